"""From a model to an artifact. `compilation.py` is the place to start reading."""
