"""Samples in the format of the release, made from Python source. Not the paper's data."""
