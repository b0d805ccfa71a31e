"""Reads the attention weights of chosen targets from a fully-adjacent layer while it runs."""
