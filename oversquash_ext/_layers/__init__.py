"""The layers, their formulas and their building blocks."""
