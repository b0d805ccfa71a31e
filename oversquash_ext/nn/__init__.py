"""Layers that take any kind of graph. Each `*Conv` has PyG's constructor and parameter names."""

from oversquash_ext.nn._encodings import laplacian_encoding, random_walk_encoding
from oversquash_ext.nn._film import FiLMConv
from oversquash_ext.nn._fully_adjacent import FullyAdjacent
from oversquash_ext.nn._gat import GATConv
from oversquash_ext.nn._gated_graph import GatedGraphConv
from oversquash_ext.nn._gatv2 import GATv2Conv
from oversquash_ext.nn._gcn import GCNConv
from oversquash_ext.nn._gin import GINConv
from oversquash_ext.nn._gps import GPSLayer
from oversquash_ext.nn._relational.edge_mlp import EdgeMLPLayer
from oversquash_ext.nn._relational.film import FiLMLayer
from oversquash_ext.nn._relational.ggnn import GGNNLayer
from oversquash_ext.nn._relational.rgat import RGATLayer
from oversquash_ext.nn._relational.rgcn import RGCNLayer
from oversquash_ext.nn._relational.rgin import RGINLayer
from oversquash_ext.nn._rgcn import RGCNConv
from oversquash_ext.nn._sage import SAGEConv
from oversquash_ext.nn._transformer import TransformerConv

__all__ = [
    "EdgeMLPLayer",
    "FiLMConv",
    "FiLMLayer",
    "FullyAdjacent",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GGNNLayer",
    "GINConv",
    "GPSLayer",
    "GatedGraphConv",
    "RGATLayer",
    "RGCNConv",
    "RGCNLayer",
    "RGINLayer",
    "SAGEConv",
    "TransformerConv",
    "laplacian_encoding",
    "random_walk_encoding",
]
