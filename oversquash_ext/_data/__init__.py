"""Packed graphs, and a reader for each format."""
