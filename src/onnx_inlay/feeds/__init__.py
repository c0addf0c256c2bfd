"""A model's inputs: read from files, checked against the model, or seeded."""
