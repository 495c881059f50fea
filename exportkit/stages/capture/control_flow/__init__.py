"""Python's branches and loops, turned into the graph's."""
