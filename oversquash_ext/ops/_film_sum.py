"""`film_sum`, and its registered ops `film_sum` and `film_sum_backward`."""

from functools import partial
from typing import Any

from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext._library import Grads, Needs, plain
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.ops._arrays import Csr, by_source, by_target
from oversquash_ext.ops._checks import check_features, check_finite, check_shape
from oversquash_ext.ops._rows import as_dtype, dense_rows, empty_like, promoted

ACTIVATIONS = ("identity", "leaky_relu", *reference.ACTIVATIONS)


def film_sum(
    x: Tensor,
    gate: Tensor | None,
    shift: Tensor,
    graph: Adjacency | Complete,
    activation: str = "relu",
    negative_slope: float = 0.01,
) -> Tensor:
    """Sums activation(gateᵢ ⊙ xⱼ + shiftᵢ) over the sources j of each target i.

    This is the message of FiLM, and without a gate that of a one-layer edge MLP. Nothing is stored
    for each pair. Time is E C over edges, and n² C for each graph of a `Complete`.

    Args:
        x: [sources, C].
        gate: [targets, C], or None for ones.
        shift: [targets, C].
        graph: the connectivity. No self loops are added, and a node without sources gets zeros.
        activation: "identity", "relu", "leaky_relu", "elu", "gelu", "silu", "tanh" or "sigmoid",
            each as torch defines it by default.
        negative_slope: the negative slope of "leaky_relu".

    Returns:
        [targets, C] in the promoted dtype of the three tensors.

    Examples:
        >>> x = torch.tensor([[1.0], [2.0], [4.0]])
        >>> ox.ops.film_sum(x, None, -x, ox.Complete.from_sizes([3])).flatten()  # Σ relu(xⱼ − xᵢ)
        tensor([4., 2., 0.])
    """
    check_features(x, graph)
    if x.dim() != 2:
        raise ValueError(f"x must have shape [nodes, channels], not {list(x.shape)}")
    shape = graph.num_targets, x.size(1)
    check_shape(shift, "shift", shape, graph)
    if gate is not None:
        check_shape(gate, "gate", shape, graph)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    check_finite(negative_slope, "negative_slope")
    if activation == "identity":
        activation, negative_slope = "leaky_relu", 1.0

    given = promoted(x, shift) if gate is None else promoted(x, shift, gate)
    dtype = given[0].dtype
    x, shift, *gates = (as_dtype(tensor, reference.accumulator(dtype)) for tensor in given)
    listed = graph._csr if isinstance(graph, Adjacency) else graph._ends
    self_pairs = isinstance(graph, Adjacency) or graph.self_pairs
    run = reference.film_sum if _native.needs_reference(x.device) else _forward_op
    gate, slope = gates[0] if gates else None, float(negative_slope)
    return as_dtype(run(x, gate, shift, activation, slope, self_pairs, listed), dtype)


def _forward(
    x: Tensor,
    gate: Tensor | None,
    shift: Tensor,
    activation: str,
    slope: float,
    self_pairs: bool,
    graph: CsrCsc | PairEnds,
) -> Tensor:
    out, rows, arrays = empty_like(shift), _dense(x, gate, shift), _arrays(graph, False)
    _native.binary.film_sum(out, None, *rows, None, False, activation, slope, arrays, self_pairs)
    return out


def _backward(
    grad: Tensor,
    x: Tensor,
    gate: Tensor | None,
    shift: Tensor,
    activation: str,
    slope: float,
    self_pairs: bool,
    graph: CsrCsc | PairEnds,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x`, `gate` and `shift`. That of an absent gate is empty."""
    grads = grad_x, grad_gate, grad_shift = _empty_grads(grad, x, gate, shift)
    rows, options = (*_dense(x, gate, shift), dense_rows(grad)), (activation, slope)
    run, wanted_gate = _native.binary.film_sum, None if gate is None else grad_gate
    run(grad_shift, wanted_gate, *rows, False, *options, _arrays(graph, False), self_pairs)
    run(grad_x, None, *rows, True, *options, _arrays(graph, True), self_pairs)
    return grads


def _dense(x: Tensor, gate: Tensor | None, shift: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gate = shift.new_ones(1, shift.size(-1)).expand_as(shift) if gate is None else gate
    return dense_rows(x), dense_rows(gate), dense_rows(shift)


def _arrays(graph: CsrCsc | PairEnds, transposed: bool) -> Csr | PairEnds:
    if isinstance(graph, PairEnds):
        return graph
    return by_source(graph) if transposed else by_target(graph)


def _empty_grads(
    grad: Tensor, x: Tensor, gate: Tensor | None, shift: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_like(x), grad.new_empty(0) if gate is None else empty_like(gate), empty_like(shift)


def _gradients(grad: Tensor, needs: Needs, x: Tensor, gate: Tensor | None, *others: Any) -> Grads:
    grad_x, grad_gate, grad_shift = _backward_op(grad, x, gate, *others)
    return grad_x, None if gate is None else grad_gate, grad_shift


def _jvp(tangents: Grads, x: Tensor, *others: Any) -> Grads:
    *_, graph = others
    blocks = reference.blocks(graph, x.size(1))
    return plain.jvp_by_blocks(reference.film_sum, blocks, tangents, x, *others)


def _plain_backward(grad: Tensor, x: Tensor, gate: Tensor | None, *others: Any) -> Grads:
    needs = True, gate is not None, True
    return plain.gradients(reference.film_sum, grad, needs, x, gate, *others)


_forward_op = _library.define_differentiable(
    "film_sum",
    _forward,
    lambda x, gate, shift, *_: empty_like(shift),
    _gradients,
    _jvp,
    by_channel=("x", "gate", "shift"),
)
_backward_op = _library.define_differentiable(
    "film_sum_backward",
    _backward,
    _empty_grads,
    partial(plain.vjp, _plain_backward),
    partial(plain.jvp, _plain_backward),
    by_channel=("grad", "x", "gate", "shift"),
)
