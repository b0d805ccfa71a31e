"""GIN cannot tell apart nodes of one Weisfeiler-Leman colour, so it needs one row for each colour.

Molecules have few: in a batch of NCI1, a third as many as nodes, over GIN's five stages.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._data.packed import PackedGraphs, offsets, runs
from oversquash_ext.graph import Adjacency


class Stage(NamedTuple):
    """The rows after one of GIN's layers."""

    counts: Tensor  # The nodes that each row stands for.
    own: Tensor  # Each row's row in the stage before.
    graph: Adjacency  # From the stage before, with self loops.


class ColouredBatch(NamedTuple):
    x: Tensor
    x_counts: Tensor
    stages: list[Stage]
    pooling: Adjacency  # From the rows of all stages, joined, to [stages × graphs].
    last_rows: Tensor  # Each node's row in the last stage.
    graph_of: Tensor
    sizes: Tensor
    labels: Tensor


class Colours:
    """The colours of a data set, numbered through all rounds. Round 0 tells features apart."""

    def __init__(self, graphs: PackedGraphs, rounds: int) -> None:
        self._graphs = graphs
        self._features, colours = _distinct_rows(graphs.x)
        nodes = torch.arange(len(colours), device=colours.device)
        source, target = graphs.edges
        list_lengths = target.bincount(minlength=len(nodes)) + 1
        list_starts = list_lengths.cumsum(0) - list_lengths
        by_round, starts = [colours], [0, len(self._features)]
        heard, lengths = [nodes[:0]], [nodes.new_zeros(starts[1])]
        for _ in range(rounds):
            # Each node's own colour, then its neighbours' in ascending order.
            keys = torch.cat(
                [nodes * (starts[-1] + 1), target * (starts[-1] + 1) + colours[source] + 1]
            )
            lists = torch.cat([colours, colours[source]])[keys.argsort()]
            count, refined = _distinct_lists(lists, list_lengths)
            examples = nodes.new_empty(count).scatter_(0, refined, nodes)
            lengths.append(list_lengths[examples])
            heard.append(lists[runs(list_starts[examples], lengths[-1])[0]])
            colours = refined + starts[-1]
            by_round.append(colours)
            starts.append(starts[-1] + count)
        self._node_colours, self._starts = torch.stack(by_round), nodes.new_tensor(starts)
        self._heard, self._lengths = torch.cat(heard), torch.cat(lengths)
        self._heard_starts = self._lengths.cumsum(0) - self._lengths

    def batch(self, chosen: Tensor) -> ColouredBatch:
        graphs = self._graphs
        sizes = graphs.sizes.index_select(0, chosen)
        nodes, graph_of, _ = runs(graphs.node_starts.index_select(0, chosen), sizes)
        colours = self._node_colours.gather(1, nodes.expand(len(self._node_colours), -1))
        present, counts = self._tally(colours.view(-1))
        row_of = torch.empty_like(self._lengths)
        row_of.scatter_(0, present, torch.arange(len(present), device=present.device))
        rows, counts = row_of.take(colours), counts.to(graphs.x.dtype)
        stages, row_at = self._stages(present, row_of, counts)

        pools = torch.arange(len(rows), device=rows.device).unsqueeze(1) * len(chosen) + graph_of
        pooling = torch.stack([rows, pools]).flatten(1).int()
        ptr = offsets(sizes.repeat(len(rows)), torch.int32)
        return ColouredBatch(
            self._features.index_select(0, present[: row_at[1]]),
            counts[: row_at[1]],
            stages,
            Adjacency._from_sorted(pooling, ptr, len(present)),
            rows[-1] - row_at[-2],
            graph_of,
            sizes,
            graphs.labels.index_select(0, chosen),
        )

    def _tally(self, colours: Tensor) -> tuple[Tensor, Tensor]:
        """The colours that occur, and how often. Counting beats sorting unless most are absent."""
        if len(self._lengths) > 20 * len(colours):
            return colours.unique(return_counts=True)
        counts = colours.bincount()
        present = counts.nonzero().squeeze(1)
        return present, counts.index_select(0, present)

    def _stages(
        self, present: Tensor, row_of: Tensor, counts: Tensor
    ) -> tuple[list[Stage], list[int]]:
        """Returns the stages, and the first row of each round followed by the end of the last."""
        lengths = self._lengths.index_select(0, present)
        entries, targets, _ = runs(self._heard_starts.index_select(0, present), lengths)
        sources = row_of.index_select(0, self._heard.index_select(0, entries))
        edges, ptr = torch.stack([sources, targets]).int(), offsets(lengths, torch.int32)
        bounds = torch.searchsorted(present, self._starts)
        row_at, entry_at = bounds.tolist(), ptr.index_select(0, bounds).tolist()
        firsts, stages = bounds.int().unsqueeze(1), []
        for stage in range(1, len(row_at) - 1):
            before, start, end = row_at[stage - 1 : stage + 2]
            own_edges = (
                edges[:, entry_at[stage] : entry_at[stage + 1]] - firsts[stage - 1 : stage + 1]
            )
            own_ptr = ptr[start : end + 1] - entry_at[stage]
            own = sources.index_select(0, ptr[start:end]) - before
            graph = Adjacency._from_sorted(own_edges, own_ptr, start - before)
            stages.append(Stage(counts[start:end], own, graph))
        return stages, row_at


def _distinct_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Like x.unique(dim=0), which takes seconds, for rows of zeros and ones."""
    node, column = x.nonzero().T
    lengths = node.bincount(minlength=len(x))
    count, numbers = _distinct_lists(column, lengths)
    examples = numbers.new_empty(count).scatter_(0, numbers, torch.arange(len(x), device=x.device))
    return x[examples], numbers


def _distinct_lists(values: Tensor, lengths: Tensor) -> tuple[int, Tensor]:
    """Numbers lists laid end to end, by length and then by content. No hash, so no collisions."""
    numbers, lists = torch.zeros_like(lengths), lengths.nonzero().squeeze(1)
    left = lengths[lists]
    # Each round names pairs of entries, so a hub takes few rounds.
    while len(lists):
        is_done = left == 1
        starts = left.cumsum(0) - left
        numbers[lists[is_done]] = values[starts[is_done]]
        lists, starts, left = lists[~is_done], starts[~is_done], left[~is_done]
        pairs = (left + 1) // 2
        place, owner, _ = runs(torch.zeros_like(starts), pairs)
        first = starts[owner] + 2 * place
        second = first + (2 * place + 1 < left[owner])  # An odd one out pairs with itself.
        keys = values[first] * (values.max() + 1) + values[second]
        values, left = keys.unique(return_inverse=True)[1], pairs
    distinct, numbers = (lengths * (numbers.max() + 1) + numbers).unique(return_inverse=True)
    return len(distinct), numbers
