"""How long the target says that a graph will take."""
