from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.reference._listing import list_edges, list_pairs
from oversquash_ext.reference._scatter import sum_rows

# Beside these there is "leaky_relu", which takes a slope.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def film_sum(
    x: Tensor,
    gate: Tensor | None,
    shift: Tensor,
    activation: str,
    slope: float,
    self_pairs: bool,
    graph: CsrCsc | PairEnds,
    block: slice | None = None,
) -> Tensor:
    """Σⱼ activation(gateᵢ xⱼ + shiftᵢ). It lists every pair, in [pairs, channels] memory."""
    if isinstance(graph, CsrCsc):
        source, target, _ = list_edges(graph, 0)
    else:
        source, target = list_pairs(graph, self_pairs, x.size(1), block)
    z = (x[source] if gate is None else gate[target] * x[source]) + shift[target]
    leaks = activation == "leaky_relu"
    messages = functional.leaky_relu(z, slope) if leaks else ACTIVATIONS[activation](z)
    return sum_rows(messages, target, shift.size(0))
