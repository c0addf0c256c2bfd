"""Run the target against the CPU, find the cause of each fault, and cure it."""
