"""Each kind of score on a dense block, and how it changes along a direction.

A node's rows are [graphs, H, nodes, C], and a pair's values [graphs, H, targets, sources]. `d_x` is
the derivative of `x` along the direction.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext.graph._csr import group_unchecked
from oversquash_ext.ops._pool import pool
from oversquash_ext.reference import cubics, place_on_spline


class Scores(NamedTuple):
    """`pull(grad, d_grad)` takes the scores' gradient to the derivatives of the inputs' gradients.

    Those are the targets', the sources' and the parameter's.
    """

    values: Tensor
    d_values: Tensor
    pull: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor | None]]


def dot(query: Tensor, key: Tensor, d_query: Tensor, d_key: Tensor, scale: float) -> Scores:
    query, d_query = query * scale, d_query * scale

    def pull(grad: Tensor, d_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        by_source = (query.mT @ d_grad + d_query.mT @ grad).mT
        return (d_grad @ key + grad @ d_key) * scale, by_source, None

    d_values = torch.cat([d_query, query], 3) @ torch.cat([key, d_key], 3).mT
    return Scores(query @ key.mT, d_values, pull)


def gat(
    query: Tensor, key: Tensor, d_query: Tensor, d_key: Tensor, scale: float, slope: float
) -> Scores:
    raw = query * scale + (key * scale).mT
    slopes = _slopes(raw, slope)

    def pull(grad: Tensor, d_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        d_grad = d_grad * slopes
        return d_grad.sum(3).unsqueeze(3) * scale, d_grad.sum(2).unsqueeze(3) * scale, None

    # Minus infinity masks a pair whatever the slope.
    values = raw * slopes if slope > 0 else torch.where(raw.isneginf(), raw, raw * slopes)
    return Scores(values, (d_query * scale + (d_key * scale).mT) * slopes, pull)


def gatv2(
    query: Tensor,
    key: Tensor,
    d_query: Tensor,
    d_key: Tensor,
    weight: Tensor,
    d_weight: Tensor,
    scale: float,
    slope: float,
) -> Scores:
    """Given its LeakyReLU's slopes, the score is linear in weight ⊙ query and in weight ⊙ key."""
    weight, d_weight = weight[:, None] * scale, d_weight[:, None] * scale
    raw = query.unsqueeze(3) + key.unsqueeze(2)
    slopes = _slopes(raw, slope)

    def pull(grad: Tensor, d_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sloped, d_sloped = slopes * grad.unsqueeze(4), slopes * d_grad.unsqueeze(4)
        by_node, by_weight = [], []
        for others, own, d_own in ((3, query, d_query), (2, key, d_key)):
            total, d_total = sloped.sum(others), d_sloped.sum(others)
            by_node.append(d_total * weight + total * d_weight)
            by_weight.append((d_total * own + total * d_own).sum((0, 2)))
        return by_node[0], by_node[1], (by_weight[0] + by_weight[1]) * scale

    d_target, d_source = d_query * weight + query * d_weight, d_key * weight + key * d_weight
    d_values = ((d_target.unsqueeze(3) + d_source.unsqueeze(2)) * slopes).sum(4)
    return Scores((raw * slopes * weight.unsqueeze(1)).sum(4), d_values, pull)


def _slopes(raw: Tensor, slope: float) -> Tensor:
    """As in torch, zero takes the sloped side. Arithmetic is several times faster than `where`."""
    is_positive = raw.detach().sign().clamp(min=0)
    return is_positive * (1 - slope) + slope


def radial(
    target: Tensor,
    source: Tensor,
    d_target: Tensor,
    d_source: Tensor,
    spline: Tensor,
    d_spline: Tensor | None,
    density: float,
) -> Scores:
    """The bias, from positions as [graphs, 3, nodes, 1]. See csrc/common/spline.h.

    It is differentiated with respect to s = distance² / 2, which is smooth where two nodes meet.
    """
    offset, d_offset = (target - source.mT) * density, (d_target - d_source.mT) * density
    squared, d_s = (offset * offset).sum(1, True), (offset * d_offset).sum(1, True)
    knots, heads = spline.size(1) - 4, spline.size(0)
    distance, knot = place_on_spline(squared, knots)
    t, is_first = distance - knot, knot == 0
    # dt/ds and t dt/ds. The spline has no term in t before the first knot, and none past the last.
    rate = distance.clamp(min=1).reciprocal().masked_fill(is_first | (knot == knots), 0)
    ratio = (t * rate).masked_fill(is_first, 1)

    def look_up(spline: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The value, its derivative in s, and the factors of t, t² and t³."""
        table = cubics(spline).flatten(0, 1)
        found = table.gather(1, knot.view(1, -1).expand(4 * heads, -1))
        constant, *factors = found.view(4, heads, *knot[:, 0].shape).transpose(1, 2)
        linear, square, cube = factors
        value = constant.addcmul(t, linear.addcmul(t, square.addcmul(t, cube)))
        slope = (linear * rate).addcmul(square, 2 * ratio).addcmul(cube, 3 * ratio * t)
        return value, slope, linear, square, cube

    values, slope, linear, square, cube = look_up(spline)
    # The second derivative in s, with its terms kept apart so that none cancels near distance 0.
    d_log = d_s / squared.masked_fill(squared < torch.finfo(squared.dtype).tiny ** 0.5, torch.inf)
    d_log = d_log.masked_fill(knot == knots, 0)
    d_slope = (linear * (-rate * d_log)).addcmul(square, 2 * (1 - ratio) * d_log)
    d_slope, d_values = d_slope.addcmul(cube, 3 * t * (2 - ratio) * d_log), slope * d_s
    if d_spline is not None:
        by_spline, slope_by_spline, *_ = look_up(d_spline)
        d_values, d_slope = d_values + by_spline, d_slope + slope_by_spline

    def pull(grad: Tensor, d_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_force = offset * (d_grad * slope).addcmul(grad, d_slope).sum(1, True)
        d_force = d_force.addcmul(d_offset, (grad * slope).sum(1, True))
        moments = [
            d_grad,
            (d_grad * t).addcmul(grad, rate * d_s),
            (d_grad * (t * t)).addcmul(grad, 2 * ratio * d_s),
            (d_grad * (t * t * t)).addcmul(grad, 3 * ratio * t * d_s),
        ]
        return (
            d_force.sum(3).unsqueeze(3) * density,
            d_force.sum(2).unsqueeze(3) * -density,
            _into_spline(moments, knot, knots),
        )

    return Scores(values, d_values, pull)


def _into_spline(moments: list[Tensor], knot: Tensor, knots: int) -> Tensor:
    """Takes the gradients of each pair's factors of 1, t, t² and t³ to that of the spline."""
    rows = torch.stack([moment.movedim(1, 3) for moment in moments], 3).flatten(0, 2)
    # Unlike index_add, pooling is bitwise repeatable on a GPU.
    sums = pool(rows.flatten(1), group_unchecked(knot.flatten().int(), knots + 1), "sum")
    constant, linear, square, cube = sums.T.unflatten(0, (4, -1))
    square = square + constant / 3
    window = (
        (square - linear) / 2 - cube / 6,
        constant - square + cube / 2,
        (square + linear - cube) / 2,
        cube / 6,
    )
    return torch.stack([pad(part, (i, 3 - i)) for i, part in enumerate(window)]).sum(0)
