"""Reads a file that holds one graph, in whichever format."""
