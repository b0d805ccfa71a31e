"""Graphs as SciPy matrices, for the diagnostics, the rewirings and the encodings."""
