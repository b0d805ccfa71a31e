"""Tree-NeighborsMatch: a tree's root must fetch the value of the leaf that has its key."""
