"""Layers that take any kind of graph. Each `*Conv` has PyG's constructor and parameter names."""

from oversquash_ext._convert.module import FullyAdjacent
from oversquash_ext._layers.encodings import laplacian_encoding, random_walk_encoding
from oversquash_ext._layers.film import FiLMConv
from oversquash_ext._layers.gat import GATConv
from oversquash_ext._layers.gated_graph import GatedGraphConv
from oversquash_ext._layers.gatv2 import GATv2Conv
from oversquash_ext._layers.gcn import GCNConv
from oversquash_ext._layers.gin import GINConv
from oversquash_ext._layers.gps import GPSLayer
from oversquash_ext._layers.relational.edge_mlp import EdgeMLPLayer
from oversquash_ext._layers.relational.film import FiLMLayer
from oversquash_ext._layers.relational.ggnn import GGNNLayer
from oversquash_ext._layers.relational.rgat import RGATLayer
from oversquash_ext._layers.relational.rgcn import RGCNLayer
from oversquash_ext._layers.relational.rgin import RGINLayer
from oversquash_ext._layers.rgcn import RGCNConv
from oversquash_ext._layers.sage import SAGEConv
from oversquash_ext._layers.transformer import TransformerConv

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
