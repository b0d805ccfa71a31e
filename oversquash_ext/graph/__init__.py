"""Connectivity as a value: checked once, then handed to any op or layer."""

from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._complete import Complete

__all__ = ["Adjacency", "Complete"]
