"""Attention on whole matrices, and the derivatives that training on forces takes."""

import torch
from torch.nn.functional import leaky_relu

from oversquash_ext.reference._dropout import keeps

CUTOFF = 2.5


def dense_scores(score, query, key, weight=None):
    """[H, targets, sources], with a slope of 0.2, and a scale of 0.7 for the dot product."""
    if score == "dot":
        return torch.einsum("ihc,jhc->hij", query, key) * 0.7
    summed = leaky_relu(query[:, None] + key, 0.2)
    return (summed if score == "gat" else (summed * weight).sum(3)).permute(2, 0, 1)


def explicit_bias(pos, radial):
    """[H, n, n], as a sum of B-splines. No two nodes may meet."""
    knots, own = radial.size(1), torch.eye(len(pos))
    distance = ((pos[:, None] - pos).square().sum(2) + own).sqrt() * (1 - own)
    centres = torch.arange(-1, knots + 3)
    gap = (distance.clamp(max=CUTOFF).unsqueeze(2) * knots / CUTOFF - centres).abs()
    basis = ((2 - gap).relu() ** 3 - 4 * (1 - gap).relu() ** 3) / 6
    return (basis @ radial[:, centres.abs().clamp(max=knots - 1)].T).permute(2, 0, 1)


def dense_attention(scores, value, batch, self_pairs, dropout=0.0):
    """The output and the lse, which is 0 without sources. Dropout is that of `seeded`."""
    nodes = torch.arange(len(batch))
    is_pair = (batch[:, None] == batch) & (self_pairs | (nodes[:, None] != nodes))
    has_sources = is_pair.any(1, keepdim=True)
    scores = scores.masked_fill(~is_pair & has_sources, -torch.inf)
    weights = scores.softmax(2) * has_sources
    if dropout:
        seed = seeded(torch.randint)(-(2**31), 2**31, (2,), dtype=torch.int32)
        kept = keeps(seed, *torch.cartesian_prod(nodes, nodes).T, len(scores), dropout)
        weights = weights * kept.T.view_as(weights) / (1 - dropout)
    return torch.einsum("hij,jhc->ihc", weights, value), scores.logsumexp(2).T * has_sources


def seeded(function):
    def run(*arguments, **keywords):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return function(*arguments, **keywords)

    return run


def derivatives(function, inputs, order):
    """The output, then for each order the gradients of a curved loss on the results before."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    found = results = [function(*leaves)]
    for step in range(order):
        loss = sum((x / 4 + 1).sin().sum() for x in results)
        results = torch.autograd.grad(loss, leaves, create_graph=step < order - 1)
        found = [*found, *results]
    return [x.detach().cpu() for x in found]


def assert_near(actual, expected, share):
    """Each error is within a `share` of its tensor's largest value."""
    for got, wanted in zip(actual, expected, strict=True):
        size = float(wanted.abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=share * max(size, 0.1))
