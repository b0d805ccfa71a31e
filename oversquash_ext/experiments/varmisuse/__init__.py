"""Choosing the variable that belongs in a blank of a program."""
