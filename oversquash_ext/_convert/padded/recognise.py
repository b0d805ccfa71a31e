"""Tells, from a module's parameters and code, whether it takes an adjacency matrix."""

import dis
import re
from collections.abc import Sequence

from torch import nn

from oversquash_ext._convert.bytecode import names_used, reachable

_MATRIX_NAME = re.compile(
    r"A|(.*_)?(?i:adj(?!ust)(?!.*(list|ind|idx)).*)|(?i:a_?(hat|norm|tilde|mat))|links|support"
)
_NO_LAYER, _LAYER = re.compile("(?i)pool|loss|readout"), re.compile("(?i)conv|gcn|sage")
MASK_NAMES = ("mask", "node_mask", "x_mask", "masks")
_READING_A_LIST = ("scatter", "segment", "index_add", "index_reduce", "sparse_coo", "to_dense_adj")
_MAKING_A_LIST = {"nonzero", "indices", "_indices", "dense_to_sparse"}
_ATTENDING = {"softmax", "scaled_dot_product_attention"}
_REDUCTIONS = {"sum", "mean", "max", "amax"}
_PRODUCTS = {"matmul", "mm", "bmm", "spmm", "einsum", "baddbmm", "addmm", "tensordot"}


def matrix_argument(layer: nn.Module, names: Sequence[str]) -> str | None:
    """Names the parameter of a user's layer that takes the matrix, if one does."""
    found = [name for name in names if _MATRIX_NAME.fullmatch(name)]
    if len(found) != 1 or len(names) < 2 or hasattr(layer, "propagate"):
        return None
    words = names_used(layer)
    reads_list = any(part in word for word in words for part in _READING_A_LIST) or any(
        hasattr(part, "propagate") for part in layer.modules()
    )
    return found[0] if not reads_list or words & _MAKING_A_LIST else None


def mask_argument(names: Sequence[str]) -> str | None:
    return next((name for name in MASK_NAMES if name in names), None)


def mixes_nodes(layer: nn.Module) -> bool:
    """Whether the code mixes rows by a matrix or attends, and is no pooling or loss by its name."""
    name = type(layer).__name__
    if _NO_LAYER.search(name) and not _LAYER.search(name):
        return False
    if names_used(layer) & (_PRODUCTS | _ATTENDING):
        return True
    codes = reachable(list(type(layer).__mro__))
    steps = [step for code in codes for step in dis.get_instructions(code)]
    if any(step.opname == "BINARY_OP" and step.argrepr == "@" for step in steps):
        return True
    return bool(names_used(layer) & _REDUCTIONS) and any(map(_broadcasts, steps, steps[1:]))


def _broadcasts(step: dis.Instruction, after: dis.Instruction) -> bool:
    """Whether these are `adj.unsqueeze` or `adj[..., None]`, which spread it over the features."""
    is_matrix = step.opname.startswith("LOAD_FAST") and _MATRIX_NAME.fullmatch(
        step.argrepr.rpartition(" ")[2]
    )
    is_indexed = isinstance(after.argval, tuple) and None in after.argval
    return bool(is_matrix) and (is_indexed or after.argval == "unsqueeze")


def attends(layer: nn.Module) -> bool:
    return not _ATTENDING.isdisjoint(names_used(layer))


def only_rank(layer: nn.Module) -> int | None:
    """Returns the dimensions that the matrix must have, if the layer's products allow no other."""
    products = names_used(layer) & _PRODUCTS
    is_flat, is_batched = products & {"mm", "spmm", "addmm"}, products & {"bmm", "baddbmm"}
    return None if bool(is_flat) == bool(is_batched) else 2 if is_flat else 3
