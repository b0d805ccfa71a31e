"""Layers without a fast form that cannot take all pairs, or that name their edge width oddly."""

from collections.abc import Callable
from typing import Any

from oversquash_ext._convert.plans import NO_ADAPTER, Adapter, CallSpec, Unsupported


def _refused(reason: str) -> Adapter:
    def plan(layer: Any, spec: CallSpec) -> Unsupported:
        if spec.pairs:
            raise TypeError(f"{type(layer).__name__} has no fully-adjacent form: {reason}.")
        return Unsupported(reason)

    return Adapter(plan)


def _with_edge_width(width: Callable[[Any], int | None]) -> Adapter:
    return Adapter(NO_ADAPTER.plan, edge_width=lambda layer, node_width: width(layer))


ADAPTERS = {
    f"torch_geometric.nn.conv.{name}": adapter
    for name, adapter in {
        "meshcnn_conv.MeshCNNConv": _refused("it needs exactly four neighbours for each element"),
        "cg_conv.CGConv": _with_edge_width(lambda layer: layer.dim or None),
        "gmm_conv.GMMConv": _with_edge_width(lambda layer: layer.dim),
        "spline_conv.SplineConv": _with_edge_width(lambda layer: layer.dim),
        # Only its network knows the width.
        "nn_conv.NNConv": _with_edge_width(lambda layer: -1),
    }.items()
}
