"""`radial_attention`, and its registered ops `attend_radial` and `attend_radial_backward`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext import _library, _native, reference
from oversquash_ext._library import Grads, Needs
from oversquash_ext.graph import Complete
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.ops._attention import _check_shared
from oversquash_ext.ops._checks import check_finite, check_floats, check_shape
from oversquash_ext.ops._rows import aligned_rows, as_dtype, dense_rows, empty_like, promoted
from oversquash_ext.ops._second_order import Inputs, Setup, second_order
from oversquash_ext.reference import Settings, accumulator

_AXES = 3


def radial_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Complete,
    pos: Tensor | tuple[Tensor, Tensor],
    radial: Tensor,
    cutoff: float,
    scale: float | None = None,
    *,
    dropout: float = 0.0,
) -> Tensor:
    """Attention over all pairs with the score scale · queryᵢ · keyⱼ + bias(‖posᵢ − posⱼ‖).

    Each head's bias is a cubic B-spline, which is flat at distance 0 and constant from the cutoff
    on. It is twice differentiable in the positions, even where two nodes meet. Memory is linear in
    the nodes, for training on forces too. A pair costs the same for any K; on a GPU, backward holds
    K + 4 values for each node and head.

    To use another function f of distance, such as Gaussians and an MLP, pass its values at the
    distances k · cutoff / K as `radial`. The spline smooths them: away from both ends it differs
    from f by about f″ · (cutoff / K)² / 6.

    Args:
        query: [targets, H, C].
        key: [sources, H, C].
        value: [sources, H, C].
        graph: the nodes of each graph. Pairs beyond the cutoff still attend to each other.
        pos: [N, D], with D from 1 to 3, or for two sets of nodes (source_pos, target_pos). There
            are no periodic boundaries. Positions are subtracted in float32 or more, even under
            autocast, and float64 ones make the whole op run in float64.
        radial: [H, K], the spline's finite coefficients. Column k is close to the bias at the
            distance k · cutoff / K, and the last column is the bias from the cutoff on.
        cutoff: a distance, in the unit of `pos`.
        scale: by default 1 / √C.
        dropout: the share of attention weights to drop. Pass 0 outside training.

    Returns:
        [targets, H, C] in the promoted dtype of `query`, `key` and `value`.

    Examples:
        >>> pos, graph = torch.randn(5, 3, requires_grad=True), ox.Complete.from_sizes([3, 2])
        >>> radial = torch.nn.Parameter(torch.zeros(4, 32))
        >>> out = ox.ops.radial_attention(*torch.randn(3, 5, 4, 16), graph, pos, radial, 6.0)
        >>> (forces,) = torch.autograd.grad(-out.square().sum(), pos, create_graph=True)
        >>> forces.square().mean().backward()  # a loss on the forces reaches the spline
        >>> radial.grad.shape
        torch.Size([4, 32])
    """
    _check(query, key, value, graph, radial, cutoff, dropout)
    pos = _joined_positions(pos, graph)
    width = value.size(2)
    if scale is None:
        scale = width**-0.5
    else:
        check_finite(scale, "scale")
    over = "pairs" if graph.self_pairs else "others"
    settings = Settings("dot", over, float(scale), 0.0, float(dropout), 0)
    seed = None
    if dropout > 0:
        seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=value.device)
    options = seed, settings, radial.size(1) / float(cutoff), graph._ends

    heads = promoted(query, key, value)
    result_dtype = heads[0].dtype
    dtype = accumulator(torch.promote_types(result_dtype, pos.dtype))
    query, key, value, pos, radial = (as_dtype(x, dtype) for x in (*heads, pos, radial))
    spline = reference.spline_of(radial)
    if _native.needs_reference(value.device):
        out = reference.radial_attention(query, key, value, pos, spline, *options)
        return as_dtype(out, result_dtype)

    if pos.size(1) < _AXES:
        pos = pad(pos, (0, _AXES - pos.size(1)))
    if (padding := -width % _native.HEAD_MULTIPLE) > 0:
        query, key, value = (pad(x, (0, padding)) for x in (query, key, value))
    out, _ = _forward_op(query, key, value, pos, spline, *options, graph._extents)
    return as_dtype(out[:, :, :width].contiguous() if padding > 0 else out, result_dtype)


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Complete,
    radial: Tensor,
    cutoff: float,
    dropout: float,
) -> None:
    if not isinstance(graph, Complete):
        raise TypeError(
            f"graph must be a Complete, not {type(graph).__name__}. Over listed edges, give "
            "dot_attention each edge's bias as edge_bias."
        )
    targets = _check_shared(value, "value", graph, None, dropout)
    check_shape(key, "key", value.shape, graph)
    check_shape(query, "query", (targets, *value.shape[1:]), graph)
    check_floats(radial, "radial")
    if radial.dim() != 2 or radial.size(1) == 0:
        raise ValueError(
            f"radial must have shape [heads, K], with K of at least 1, not {list(radial.shape)}"
        )
    check_shape(radial, "radial", (value.size(1), radial.size(1)), graph)
    check_finite(cutoff, "cutoff")
    if not cutoff > 0:
        raise ValueError(f"cutoff must be positive, not {cutoff}")


def _joined_positions(pos: Tensor | tuple[Tensor, Tensor], graph: Complete) -> Tensor:
    """Checks them. The sources are the first rows of the result, and the targets are the last."""
    if isinstance(pos, (tuple, list)) and len(pos) == 2:
        sets = [
            (pos[0], "source_pos", graph.num_sources),
            (pos[1], "target_pos", graph.num_targets),
        ]
    elif graph.is_bipartite:
        raise TypeError(
            f"with Complete.between, pos must be (source_pos, target_pos), not {type(pos).__name__}"
        )
    else:
        sets = [(pos, "pos", graph.num_nodes)]
    for own, name, nodes in sets:
        check_floats(own, name)
        if own.dim() != 2 or not 1 <= own.size(1) <= _AXES:
            raise ValueError(
                f"{name} must have shape [nodes, D], with D from 1 to 3, not {list(own.shape)}"
            )
        check_shape(own, name, (nodes, sets[0][0].size(1)), graph)
    wide = [as_dtype(own, accumulator(own.dtype)) for own, *_ in sets]  # Or autocast may refuse.
    return wide[0] if len(wide) == 1 else torch.cat(wide)


class Results(NamedTuple):
    """The output, and each target's highest score and normaliser."""

    out: Tensor
    stats: Tensor


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos: Tensor,
    spline: Tensor,
    seed: Tensor | None,
    settings: Settings,
    density: float,
    graph: PairEnds,
    extents: Tensor,
) -> tuple[Tensor, Tensor]:
    results = _empty_results(query)
    if value.size(0) == 0:
        for part in results:
            part.zero_()
    _launch(results, (), (query, key, value, pos, spline), seed, settings, density, graph)
    return results


def _backward(
    grad: Tensor,
    results: Results,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos: Tensor,
    spline: Tensor,
    seed: Tensor | None,
    settings: Settings,
    density: float,
    graph: PairEnds,
    extents: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = query, key, value, pos, spline
    grad_query, grad_key, grad_value, grad_spline = map(empty_like, (query, key, value, spline))
    (sources, heads, _), targets = value.shape, query.size(0)
    if sources == 0 or targets == 0:
        return tuple(x.new_zeros(x.shape) for x in inputs)  # type: ignore[return-value]
    # A node's gradient has a part for each head, and for each end that the node stands at.
    is_shared = pos.size(0) == sources
    pos_parts = pos.new_empty(pos.size(0), (1 + is_shared) * heads, _AXES)
    parts = pos_parts.flatten(1)
    by_end = parts.chunk(2, 1) if is_shared else parts.split([sources, targets])
    matrices = (x.flatten(1) for x in (grad_query, grad_key, grad_value))
    grads = aligned_rows(grad.flatten(1)), *matrices, *by_end, grad_spline
    _launch(results, grads, inputs, seed, settings, density, graph)
    return grad_query, grad_key, grad_value, pos_parts.sum(1), grad_spline


def _launch(
    results: tuple[Tensor, Tensor],
    grads: tuple[Tensor, ...],
    inputs: tuple[Tensor, ...],
    seed: Tensor | None,
    settings: Settings,
    density: float,
    graph: PairEnds,
) -> None:
    """Runs the forward pass, or given `grads` the backward pass."""
    (out, stats), (*heads, pos, spline) = results, inputs
    pos, sources, targets = dense_rows(pos), heads[2].size(0), out.size(0)
    is_shared = pos.size(0) == sources == targets
    by_end = (pos, pos) if is_shared else pos.split([sources, targets])
    _native.binary.attend_radial(
        (settings.scale, settings.dropout, density),
        (*(aligned_rows(x.flatten(1)) for x in heads), *by_end, dense_rows(spline), seed),
        (aligned_rows(out.flatten(1)), stats),
        grads,
        graph,
        settings.over == "pairs",
    )


def _empty_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return empty_like(query), query.new_empty(query.size(0), 2 * query.size(1))


def _empty_grads(grad: Tensor, results: Results, *args: Any) -> tuple[Tensor, ...]:
    return tuple(map(empty_like, args[:5]))


def _save(results: tuple[Tensor, Tensor], *args: object) -> tuple[object, ...]:
    kept, is_changed = _library.keep(results[0])
    return Results(kept, results[1]), is_changed, *args


def _gradients(
    grad: Tensor, needs: Needs, results: Results, is_changed: Callable[[], bool], *args: Any
) -> Grads:
    if is_changed():
        results = results._replace(out=_forward_op(*args)[0].detach())
    return _backward_op(grad, results, *args)


def _along(direction: Grads, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The derivatives of the output and of the five gradients."""
    inputs, steps = (Inputs(x[0], x[1], x[2], None, x[3], x[4]) for x in (args, direction))
    d_out, _, found = second_order(grad, None, inputs, steps, Setup(*args[5:]))
    return d_out, found.query, found.key, found.value, found.pos, found.spline


def _jvp(tangents: Grads, query: Tensor, *others: Any) -> Grads:
    return _along(tangents, torch.zeros_like(query), query, *others)[0], None


def _backward_gradients(
    grads: Grads, needs: Needs, grad: Tensor, results: Results, *args: Any
) -> Grads:
    d_out, *d_grads = _along(grads, grad, *args)
    return d_out, None, *d_grads


def _backward_jvp(tangents: Grads, grad: Tensor, results: Results, *args: Any) -> Grads:
    d_grad, _, *direction = tangents
    _, *d_grads = _along(direction, grad, *args)
    if d_grad is None:
        return tuple(d_grads)
    return tuple(map(torch.add, d_grads, _backward_op(d_grad, results, *args)))


_forward_op = _library.define_differentiable(
    "attend_radial", _forward, _empty_results, _gradients, _jvp, save=_save, has_aux=True
)
_backward_op = _library.define_differentiable(
    "attend_radial_backward", _backward, _empty_grads, _backward_gradients, _backward_jvp
)
