"""One training loop, its run folders, and sweeps. Private: the command is the interface."""
