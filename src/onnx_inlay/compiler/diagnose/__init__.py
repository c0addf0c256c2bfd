"""Which nodes are to blame for a wrong result, and which inputs would show one."""
