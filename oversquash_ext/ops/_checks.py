"""Checks on the tensors and options that users hand to ops and layers."""

import numbers
import sys

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume
from oversquash_ext._native import MAX_COUNT
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._checks import check_dense, check_elements, check_same_device
from oversquash_ext.ops._rows import FLOAT_TYPES


def parse_reduce(reduce: str, name: str = "reduce") -> str:
    if reduce not in ("sum", "add", "mean", "max", "min"):
        raise ValueError(f"{name} must be 'sum', 'add', 'mean', 'max' or 'min', not {reduce!r}")
    return "sum" if reduce == "add" else reduce


def check_floats(x: Tensor, name: str) -> None:
    check_dense(x, name)
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {x.dtype}")


def check_features(x: Tensor, graph: Adjacency | Complete, name: str = "x") -> None:
    if not isinstance(graph, (Adjacency, Complete)):
        raise TypeError(
            f"graph must be an Adjacency or a Complete, not {type(graph).__name__}. "
            "Build one with Adjacency(edge_index, num_nodes) or Complete(batch)."
        )
    graph._join_stream()
    check_floats(x, name)
    if x.dim() == 0:
        raise ValueError(f"{name} must have a row for each node, but is a scalar")
    check_same_device(x, name, graph.device, "the graph")
    sources = graph.num_sources
    if torch.compiler.is_compiling():  # Either count may be unknown until run time.
        assume(x.size(0) == sources)
    elif x.size(0) != sources:
        raise ValueError(f"{name} has {x.size(0)} rows, but the graph has {sources} source nodes")
    elif x.numel() > MAX_COUNT:
        check_elements(x.shape[1:], f"a row of {name}")


def check_edge_weight(edge_weight: Tensor, graph: Adjacency | Complete) -> None:
    if isinstance(graph, Complete):
        raise ValueError("edge_weight cannot be used with a Complete, which lists no edges")
    check_dense(edge_weight, "edge_weight")
    if edge_weight.is_complex():
        raise TypeError(f"edge_weight must be real, not {edge_weight.dtype}")
    check_same_device(edge_weight, "edge_weight", graph.device, "the graph")
    if edge_weight.shape != (graph.num_edges,):
        raise ValueError(
            f"edge_weight must have shape [{graph.num_edges}], one entry for each edge, "
            f"not {list(edge_weight.shape)}"
        )


def check_shape(
    tensor: Tensor, name: str, shape: tuple[int, ...], graph: Adjacency | Complete
) -> None:
    check_floats(tensor, name)
    check_same_device(tensor, name, graph.device, "the graph")
    if torch.compiler.is_compiling() and tensor.dim() == len(shape):
        for found, wanted in zip(tensor.shape, shape, strict=True):
            assume(found == wanted)  # The count of nodes may be unknown until run time.
    elif tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_finite(number: float, name: str) -> None:
    if not isinstance(number, (numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, not {type(number).__name__}")
    if not -sys.float_info.max <= number <= sys.float_info.max:
        raise ValueError(f"{name} must be finite, not {number}")


def check_dropout(dropout: float) -> None:
    check_finite(dropout, "dropout")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must lie between 0 and 1, not {dropout}")
