"""Serves padded [B, N, d] input, and the layers that take an adjacency matrix."""
