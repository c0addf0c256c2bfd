"""The on-disk cache that the loader and the compiler share. Everything in it is disposable."""
