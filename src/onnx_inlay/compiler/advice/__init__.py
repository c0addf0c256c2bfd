"""Try each flag that might help before a report advises it. Start at `adviser.py`."""
