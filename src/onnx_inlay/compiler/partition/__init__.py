"""Decide where each node runs."""
