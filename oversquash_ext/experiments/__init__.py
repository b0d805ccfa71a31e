"""The paper's experiments. Private: the command is the interface."""
