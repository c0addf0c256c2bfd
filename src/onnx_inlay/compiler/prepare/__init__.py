"""Turn the user's model into one with fixed shapes, known types and private constants."""
