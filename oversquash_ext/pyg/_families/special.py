"""Layers without a fast form that explicit edges do not serve as they serve any other."""

from typing import Any

from oversquash_ext.nn._adapters import UNKNOWN, Adapter, Case


def _refused(reason: str) -> Adapter:
    def plan(layer: Any, case: Case) -> str:
        if case.pairs:
            raise TypeError(f"{type(layer).__name__} has no fully-adjacent form: {reason}.")
        return reason

    return Adapter(plan)


ADAPTERS = {
    f"torch_geometric.nn.conv.{name}": adapter
    for name, adapter in {
        "meshcnn_conv.MeshCNNConv": _refused("it needs exactly four neighbours for each element"),
        # It needs edge features, of a width that only its network knows.
        "nn_conv.NNConv": Adapter(UNKNOWN.plan, edge_width=lambda layer, node_width: -1),
    }.items()
}
