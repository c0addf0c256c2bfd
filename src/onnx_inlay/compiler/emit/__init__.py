"""What a compile writes: the artifact, its plan, and the graph as it was built."""
