import torch
from torch import Tensor

from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.reference._attention import Settings, _softmax
from oversquash_ext.reference._dropout import keeps
from oversquash_ext.reference._listing import list_pairs
from oversquash_ext.reference._scatter import sum_rows


def spline_of(radial: Tensor) -> Tensor:
    """Pads [H, knots] to [H, knots + 4], so that the spline is flat at 0 and past the last knot."""
    repeated = torch.cat([radial, radial[:, -1:].expand(-1, 3)], 1)
    return torch.cat([repeated[:, 1:2], repeated], 1)


def cubics(spline: Tensor) -> Tensor:
    """Turns [H, knots + 4] coefficients into [4, H, knots + 1] factors of 1, t, t² and t³.

    Here t is the fraction of the way from one knot to the next. See csrc/common/spline.h.
    """
    before, own, after, last = (spline[:, i : spline.size(1) - 3 + i] for i in range(4))
    square = ((before - own) + (after - own)) / 2
    cube = (last - before) / 6 - (after - own) / 2
    return torch.stack([own + square / 3, (after - before) / 2, square, cube])


def place_on_spline(squared: Tensor, knots: int) -> tuple[Tensor, Tensor]:
    """Returns a distance that stops at the last knot, and the knot before it.

    The distance has the derivative 0 at 0.
    """
    is_zero = squared == 0
    distance = squared.masked_fill(is_zero, 1).clamp(max=knots**2).sqrt().masked_fill(is_zero, 0)
    return distance, distance.detach().nan_to_num(knots).long()


def radial_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos: Tensor,
    spline: Tensor,
    seed: Tensor | None,
    settings: Settings,
    density: float,
    graph: PairEnds,
) -> Tensor:
    """Dot attention whose scores add a `spline` of the distance. It lists every pair.

    The spline comes from `spline_of`, and its knots are 1 / `density` apart. The sources are the
    first rows of `pos`, and the targets are the last.
    """
    _, heads, width = value.shape
    source, target = list_pairs(graph, settings.over == "pairs", heads * width, None)
    squared = (
        ((pos[target + (pos.size(0) - query.size(0))] - pos[source]) * density).square().sum(1)
    )
    distance, knot = place_on_spline(squared, spline.size(1) - 4)
    constant, linear, square, cube = cubics(spline)[:, :, knot]
    # Before the first knot, no derivative may pass through a root that is squared again.
    t, is_first = distance - knot, knot == 0
    bias = constant + linear * t.masked_fill(is_first, 0)
    bias = bias + (square + cube * t) * torch.where(is_first, squared, t * t)

    scores = (query[target] * key[source]).sum(2) * settings.scale + bias.T
    shares, _ = _softmax(scores, target, query.size(0))
    if seed is not None:
        factor = 1 / (1 - settings.dropout) if settings.dropout < 1 else 0
        shares = shares * keeps(seed, target, source, heads, settings.dropout) * factor
    return sum_rows(shares.unsqueeze(2) * value[source], target, query.size(0))
