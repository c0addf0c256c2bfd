"""`inlay bench` and `inlay run`, which try a user's model."""
