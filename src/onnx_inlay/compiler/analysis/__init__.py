"""What a graph shows without a run: the ranges of its values, and what amplifies their errors."""
