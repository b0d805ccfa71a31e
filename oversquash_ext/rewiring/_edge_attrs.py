"""Finds the attributes of a PyG `Data` that have a row for each edge, and extends them."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oversquash_ext.rewiring._rewired import Change

_REWIRED = ("edge_index", "edge_type")
_NODE_NAMES = ("x", "pos", "z", "batch", "n_id")


def extended_attrs(data: Any, names: Sequence[str] | None, change: Change) -> dict[str, Any]:
    """Returns the named attributes after the change; by default, those whose names say "edge"."""
    count, extended = data.edge_index.size(1), {}
    for name in _by_name(data, change) if names is None else names:
        if name in _REWIRED:
            continue
        if name not in data:
            raise ValueError(f"edge_attrs names {name!r}, which the data does not have")
        if (rows := _rows(data[name], axis := _axis(data, name) or 0)) != count:
            raise ValueError(
                f"data.{name} has {'no' if rows is None else rows} rows, but there are {count} "
                "edges. List in edge_attrs only the attributes that have a row for each edge."
            )
        extended[name] = _extend(data[name], axis, change, fill=int(name == "edge_weight"))
    return extended


def _by_name(data: Any, change: Change) -> list[str]:
    """Picks the attributes named after the edges. Raises if any other might belong to them."""
    count, certain, doubtful = data.edge_index.size(1), [], []
    for name, value in sorted(data.to_dict().items()):
        axis, words = _axis(data, name), {word.removesuffix("s") for word in name.split("_")}
        if name in _REWIRED or axis is None or _is_of_other_edges(data, name, change):
            continue
        rows = _rows(value, axis)
        says_node = "edge" not in words and ("node" in words or name in _NODE_NAMES)
        if "edge" in words and not words & {"node", "index", "label"} and rows is not None:
            certain.append(name)
        elif _holds_rows(value, axis, count) and not (says_node and rows == data.num_nodes):
            doubtful.append(name)
    if doubtful:
        raise ValueError(
            f"The length of {' and '.join(f'data.{name}' for name in doubtful)} is the number of "
            "edges, which may be chance. List every attribute that has a row for each edge: from "
            f"edge_attrs={certain} to edge_attrs={certain + doubtful}."
        )
    return certain


def _is_of_other_edges(data: Any, name: str, change: Change) -> bool:
    """Whether it is named after a second set of edges, as `edge_attr_2` is after `edge_index_2`."""
    for other, value in data.to_dict().items():
        stem, is_index, suffix = other.partition("_index")
        is_edges = is_index and "edge" in stem and getattr(value, "shape", ())[:-1] == (2,)
        if is_edges and other != "edge_index" and name.startswith(stem) and name.endswith(suffix):
            return True
    # Labels without an index of their own still fit the old edges, unless some of those go.
    return "edge_label" in name and change.kept is None


def _axis(data: Any, name: str) -> int | None:
    """The axis along which PyG batches an attribute. A whole graph's, or a matrix, has none."""
    axis = data.__cat_dim__(name, data[name])
    return axis if isinstance(axis, int) else None


def _rows(value: Any, axis: int) -> int | None:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[axis] if value.ndim else None
    return len(value) if isinstance(value, list | tuple) else None


def _holds_rows(value: Any, axis: int, count: int) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_rows(inner, axis, count) for inner in value.values())
    return _rows(value, axis) == count


def _extend(value: Any, axis: int, change: Change, fill: int) -> Any:
    kept = slice(None) if change.kept is None else change.kept
    if isinstance(value, list | tuple):
        old = [value[edge] for edge in np.arange(len(value))[kept]]
        new = fill if all(isinstance(one, Number) for one in value) else None
        return type(value)(old + [new] * change.added.shape[1])
    rows = value.swapaxes(0, axis)[kept]
    shape = (change.added.shape[1], *rows.shape[1:])
    if isinstance(rows, Tensor):
        return torch.cat([rows, rows.new_full(shape, fill)]).swapaxes(0, axis)
    make = np.ones if fill else np.zeros  # np.full would fill text with "0".
    return np.concatenate([rows, make(shape, rows.dtype)]).swapaxes(0, axis)
