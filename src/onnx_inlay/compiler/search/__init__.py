"""Evaluate a recipe, find its issues, and accept or reject cures. Start at `loop.py`."""
