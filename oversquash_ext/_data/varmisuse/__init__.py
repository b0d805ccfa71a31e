"""Reads VarMisuse samples, and makes them from Python source."""
