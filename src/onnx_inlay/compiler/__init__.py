"""From a model to an artifact. `pipeline.py` is the place to start reading."""
