"""Regression on the molecules of QM9."""
