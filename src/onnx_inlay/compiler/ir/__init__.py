"""The graph that every stage reads, and what can be learnt from it alone."""
