"""From a model to an artifact. `driver.py` is the place to start reading."""
