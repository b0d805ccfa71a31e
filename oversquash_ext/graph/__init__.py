"""Connectivity as a value: checked once, then handed to any op or layer."""

from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._complete import Complete
from oversquash_ext.graph._edges_and_pairs import EdgesAndPairs

__all__ = ["Adjacency", "Complete", "EdgesAndPairs"]
