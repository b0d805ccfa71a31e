"""Layers that need no PyG, and take a raw `edge_index` or any kind of graph.

Each `*Conv` has the constructor and the parameter names of PyG's layer of that name. The attention
layers do not return their weights; in FA, `attention_weights` gives them.

Each `*Layer` but `GPSLayer` is a relational layer of Brockschmidt (ICML 2020), on which the paper's
QM9 and VarMisuse results rest. In their formulas, Σ runs over the edges j → i of every relation r,
and σ is `activation`: "identity", "relu", "leaky_relu", "elu", "gelu", "silu", "tanh" or "sigmoid".
Their times over all pairs are for n nodes of width d, and leave out the linear maps of nodes.

- Each matrix is a parameter [relations, inputs, outputs]. Only the cell and LayerNorm have biases.
- A node without edges has the sum 0. No self loops are added: give them a relation.
- The details are those of the authors' TensorFlow 1 code, as far as we know its defaults: Glorot
  weights, a slope of 0.2, and ε = 10⁻¹² in LayerNorm. So they differ from PyG's layers.
- Memory is n d, and a matrix meets each node that has an edge of its relation once. They share an
  index, which an `Adjacency` keeps, so pass the same one to all layers. Building it does not
  synchronise a GPU.
"""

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
