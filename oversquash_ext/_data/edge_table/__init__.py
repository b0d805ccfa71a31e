"""Reads a table with an edge on each line. pandas parses it, once its layout is known."""
