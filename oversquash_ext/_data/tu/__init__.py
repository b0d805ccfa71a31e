"""Reads data sets in the TU format."""
