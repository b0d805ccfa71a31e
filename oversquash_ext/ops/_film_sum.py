"""`film_sum`, and its registered ops `film_sum` and `film_sum_backward`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._csr import CsrCsc, Segments
from oversquash_ext.ops._checks import check_features, check_finite, check_shape, count_targets
from oversquash_ext.ops._rows import as_dtype, dense_rows, promoted

ACTIVATIONS = ("identity", "leaky_relu", *reference.ACTIVATIONS)

# The arrays are a CsrCsc, or a Segments and then None.
_SHARED_SCHEMA = (
    "Tensor x, Tensor? gate, Tensor shift, str activation, float slope, bool self_pairs, "
    "Tensor graph0, Tensor graph1, Tensor graph2, Tensor? graph3, Tensor? graph4, Tensor? graph5"
)
_NO_OTHER_GRADS = (None,) * 9


def film_sum(
    x: Tensor,
    gate: Tensor | None,
    shift: Tensor,
    graph: Adjacency | Complete,
    activation: str = "relu",
    negative_slope: float = 0.01,
) -> Tensor:
    """outᵢ = Σⱼ activation(gateᵢ ⊙ xⱼ + shiftᵢ) over each target's sources, in linear memory.

    This is the message of FiLM, and without a gate that of a one-layer edge MLP.

    Args:
        x: [sources, C].
        gate: [targets, C], or None for ones.
        shift: [targets, C].
        graph: the connectivity. No self loops are added, and a node without sources gets zeros.
        activation: "identity", "relu", "leaky_relu", "elu", "gelu", "silu", "tanh" or "sigmoid",
            each as torch defines it by default.
        negative_slope: of "leaky_relu".

    Returns:
        [targets, C] in the promoted dtype of the three tensors.
    """
    check_features(x, graph)
    if x.dim() != 2:
        raise ValueError(f"x must have shape [nodes, channels], not {list(x.shape)}")
    shape = count_targets(graph), x.size(1)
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
    inputs = x, gates[0] if gates else None, shift
    settings = activation, float(negative_slope), isinstance(graph, Adjacency) or graph.self_pairs
    listed = graph._csr if isinstance(graph, Adjacency) else graph._graphs
    if _native.needs_reference(x.device):
        return reference.film_sum(*inputs, *settings, listed).to(dtype)
    return as_dtype(_forward_op(*inputs, *settings, *listed, *[None] * (6 - len(listed))), dtype)


def _run_pass(
    out: Tensor, grad_gate: Tensor | None, grad: Tensor | None, by_source: bool, *shared: Any
) -> None:
    x, gate, shift, activation, slope, self_pairs, *arrays = shared
    gate = shift.new_ones(1, shift.size(-1)).expand_as(shift) if gate is None else gate
    batch: tuple[Tensor | None, ...] = ()
    if arrays[3] is None:
        csr, batch = (*arrays[:2], None), (None, arrays[2], None)
    else:
        csr = (*(arrays[3:5] if by_source else arrays[:2]), None)
    x, gate, shift = map(dense_rows, (x, gate, shift))
    _native.binary.film_sum(
        out, grad_gate, x, gate, shift, grad, by_source, activation, slope, csr, batch, self_pairs
    )


def _forward(*shared: Any) -> Tensor:
    out = _empty_output(*shared)
    _run_pass(out, None, None, False, *shared)
    return out


def _empty_output(x: Tensor, gate: Tensor | None, shift: Tensor, *_: Any) -> Tensor:
    return shift.new_empty(shift.shape)


def _backward(grad: Tensor, *shared: Any) -> tuple[Tensor, ...]:
    grads = of_x, of_gate, of_shift = _empty_grads(grad, *shared)
    grad = dense_rows(grad)
    _run_pass(of_shift, None if shared[1] is None else of_gate, grad, False, *shared)
    _run_pass(of_x, None, grad, True, *shared)
    return grads


def _empty_grads(grad: Tensor, *shared: Any) -> tuple[Tensor, ...]:
    return tuple(grad.new_empty(0 if like is None else like.shape) for like in shared[:3])


def _save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.settings = inputs[-9:-6]
    ctx.save_for_backward(*inputs[:-9], *inputs[-6:])


def _first_derivatives(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    of_x, of_gate, of_shift = _backward_op(grad, *saved[:3], *ctx.settings, *saved[3:])
    return of_x, None if saved[1] is None else of_gate, of_shift, *_NO_OTHER_GRADS


def _second_derivatives(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    grad, x, gate, shift, *arrays = ctx.saved_tensors
    graph = Segments(*arrays[:3]) if arrays[3] is None else CsrCsc(*arrays)

    def plain(x: Tensor, gate: Tensor | None, shift: Tensor) -> Tensor:
        activation, slope, self_pairs = ctx.settings
        return reference.film_sum(x, gate, shift, activation, slope, self_pairs, graph)

    return *_library.second_derivatives(plain, (x, gate, shift), grad, upstream), *_NO_OTHER_GRADS


_forward_op = _library.define_differentiable(
    f"film_sum({_SHARED_SCHEMA}) -> Tensor",
    _forward,
    _empty_output,
    _save,
    _first_derivatives,
    by_channel=("x", "gate", "shift"),
)
_backward_op = _library.define_differentiable(
    f"film_sum_backward(Tensor grad, {_SHARED_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _empty_grads,
    _save,
    _second_derivatives,
    by_channel=("grad", "x", "gate", "shift"),
)
