"""Hands a layer all pairs as edges, without listing them until its code needs their values."""
