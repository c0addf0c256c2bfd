"""Reading and writing model files without copying their weights."""
