import torch
from torch import Tensor

from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.reference._scatter import accumulator, gradient_only, scatter_rows


def aggregate(
    x: Tensor, graph: Adjacency | Complete, reduce: str, edge_weight: Tensor | None = None
) -> Tensor:
    """Reduces the rows of `x` [N, C] over each node's sources."""
    values = x.to(accumulator(x.dtype))
    if isinstance(graph, Adjacency):
        source, target = graph.edge_index.unbind()
        messages = values[source]
        if edge_weight is not None:
            messages = messages * edge_weight.to(values.dtype).unsqueeze(1)
        out = scatter_rows(messages, target, graph.num_targets, reduce)
    elif graph.self_pairs:
        out = _over_graph(values, graph, reduce)
    else:
        others = _over_graph(values.new_ones(graph.num_nodes, 1), graph, "sum") - 1
        if reduce in ("sum", "mean"):
            out = _sum_of_others(values, graph)
            out = out / others.clamp(min=1) if reduce == "mean" else out
        else:
            sign = 1 if reduce == "max" else -1
            out = sign * _max_of_others(sign * values, graph)
        out = torch.where(others > 0, out, 0)
    return out.to(x.dtype)


def _over_graph(values: Tensor, graph: Complete, reduce: str) -> Tensor:
    return scatter_rows(values, graph.source_batch, graph.num_graphs, reduce)[graph.target_batch]


def _sum_of_others(values: Tensor, graph: Complete) -> Tensor:
    # Sums of the nodes before and after each node, by doubling. Subtracting a node from its graph's
    # total would lose the others wherever it dwarfs them.
    order, batch = graph._graphs.perm.long(), graph.batch.sort().values
    ordered = values[order]
    before = _sum_before(ordered, batch)
    after = _sum_before(ordered.flip(0), batch.flip(0)).flip(0)
    return torch.zeros_like(values).index_add(0, order, before + after)


def _sum_before(values: Tensor, batch: Tensor) -> Tensor:
    position = torch.arange(batch.size(0), device=batch.device)

    def shifted(rows: Tensor, step: int) -> Tensor:
        same_graph = (position >= step) & (batch == batch.roll(step))
        return torch.where(same_graph.unsqueeze(1), rows.roll(step, 0), 0)

    total, step = shifted(values, 1), 1
    while step < batch.size(0):
        total, step = total + shifted(total, step), 2 * step
    return total


def _max_of_others(values: Tensor, graph: Complete) -> Tensor:
    # Everyone sees the graph's maximum, except a node that holds it alone: that sees the runner-up.
    plain = values.detach()
    first = _over_graph(plain, graph, "max")
    leads = (plain == first) | plain.isnan()
    leaders = _over_graph(leads.to(plain.dtype), graph, "sum")
    alone = leads & (leaders == 1)
    runner_up = _over_graph(values.masked_fill(alone, -torch.inf), graph, "max")
    own = gradient_only(values, leads)
    shared = (_over_graph(own, graph, "sum") - own) / (leaders - leads.to(plain.dtype)).clamp(min=1)
    return torch.where(alone, runner_up, first + shared)
