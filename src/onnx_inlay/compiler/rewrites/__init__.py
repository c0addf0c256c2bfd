"""Give a few nodes an equivalent form. Only `triggers` is imported until a rule is needed."""
