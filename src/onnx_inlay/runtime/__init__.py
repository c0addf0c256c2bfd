"""Loading in place: the session, the packed cache and memory accounting."""
