"""Layers that take either kind of graph, with PyG's constructor and parameter names."""

from oversquash_ext.nn._fully_adjacent import FullyAdjacent
from oversquash_ext.nn._gated_graph import GatedGraphConv
from oversquash_ext.nn._gcn import GCNConv
from oversquash_ext.nn._gin import GINConv
from oversquash_ext.nn._sage import SAGEConv

__all__ = ["FullyAdjacent", "GCNConv", "GINConv", "GatedGraphConv", "SAGEConv"]
