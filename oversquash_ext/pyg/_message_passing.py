"""The options that every PyG layer inherits from `MessagePassing`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.nn._adapters import qualified_name


def reduction_of(layer: Any, allowed: tuple[str, ...]) -> str:
    found = qualified_name(type(layer.aggr_module))
    for name in allowed:
        if found == f"torch_geometric.nn.aggr.basic.{name.title()}Aggregation":
            return name
    choices = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
    raise ValueError(
        f"{type(layer).__name__} with aggr={layer.aggr!r} has no fully-adjacent form: the "
        f"aggregation must be {choices}."
    )


def run_unless_explained(
    formula: Callable[..., Tensor], options: tuple[Any, ...], layer: Any, x: Tensor, graph: Complete
) -> Tensor:
    if layer.explain:
        raise RuntimeError(
            f"PyG's explainers mask edges, and a fully-adjacent {type(layer).__name__} lists none."
        )
    return formula(layer, x, graph, *options)
