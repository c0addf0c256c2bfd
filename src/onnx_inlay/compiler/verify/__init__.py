"""Compare the target with the CPU, find what is to blame, and cure it."""
