"""Give a few nodes an equivalent form: the rules, and the engine that applies them."""
