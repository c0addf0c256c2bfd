"""Run the target and the CPU in child processes, and cache what they return."""
