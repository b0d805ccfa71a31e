"""Turns a batch into one small graph for each layer, in which equal states are one row.

After `layer` layers, a node at `height` above the leaves has one of three kinds of state:

- height > layer: nothing has reached it. All such nodes of one height share a row, and all roots
  with one key.
- otherwise it depends on the node's subtree, and equal subtrees share a row.
- too late to reach the root in the layers left: it has no row, unless BatchNorm or FA reads it.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.experiments.tree import _fused as fused
from oversquash_ext.experiments.tree._config import TreeConfig
from oversquash_ext.experiments.tree._hop import Hop, Lower, graph_of
from oversquash_ext.experiments.tree._subtrees import Subtrees, tally
from oversquash_ext.graph import Adjacency


class Plan(NamedTuple):
    inputs: Adjacency  # From the key table and the value table, joined, to the first rows.
    hops: list[Hop]
    counts: Sequence[Tensor | None]  # After each hop, the batch's nodes that each row stands for.
    roots: Tensor | None  # Each example's row after the last layer, unless those are all the rows.
    nodes: int  # In the whole batch.


class _Batch(NamedTuple):
    permutations: Tensor
    keys: Tensor  # From 0.


class Planner:
    """Plans batches of the permutations `values`, and keeps the hops that all batches share."""

    def __init__(self, config: TreeConfig, values: Tensor, dtype: torch.dtype, counts: bool):
        """With `counts`, every node has a row in every layer, and the plans carry counts."""
        self._config, self._dtype, self._counts = config, dtype, counts
        self._subtrees = Subtrees(values, config.arities)
        self._leaves, self._device = values.size(1), values.device
        self._nodes = config.nodes
        self._is_fused = values.is_cpu and fused.suits(config)
        self._shared: dict[int, Hop] = {}
        self._fixed: dict[int, tuple[Lower, int, Tensor]] = {}
        self._counted: dict[int, tuple[Tensor, Tensor, list[int]]] = {}

    def plan(self, permutations: Tensor, keys: Tensor) -> Plan:
        return Plan(self._inputs, *self._plan_layers(_Batch(permutations, keys)))

    def _plan_layers(
        self, batch: _Batch
    ) -> tuple[list[Hop], Sequence[Tensor | None], Tensor | None, int]:
        keys, last = batch.keys, self._config.num_layers
        hops = []
        for layer in range(1, last + 1):
            if self._has_own_roots(layer):
                hops.append(self._hop(layer, batch))
                continue
            if layer not in self._shared:
                self._shared[layer] = self._hop(layer, batch)
            hops.append(self._shared[layer])
        counts: Sequence[Tensor | None] = [None] * last
        # With few examples for each permutation, many rows are unused, and the kernel skips them.
        is_sparse = len(keys) < 2 * len(self._subtrees.numbers[0])
        if self._counts or (self._is_fused and is_sparse):
            counts = self._count_nodes(batch)
        first, roots = self._starts(last)[self._config.depth], None
        if not self._has_own_roots(last):
            roots = first + keys
        elif first > 0:
            roots = first + self._range(len(keys))
        return hops, counts, roots, len(keys) * self._nodes

    def _is_fa(self, layer: int) -> bool:
        return self._config.fa != "none" and layer == self._config.num_layers

    def _has_own_roots(self, layer: int) -> bool:
        """Whether each example has a row for its root, and not each key."""
        return layer >= self._config.depth or self._is_fa(layer)

    def _heights(self, layer: int) -> range:
        """The heights below the root that have rows after `layer`."""
        config = self._config
        if self._is_fa(layer):
            # Over all pairs, GIN gives every node its root's sum: the root's row counts for all.
            return range(config.depth if self._counts and config.fa == "root" else 0)
        if self._counts or config.fa != "none":
            return range(config.depth)
        return range(max(0, config.depth - (config.num_layers - layer)), config.depth)

    def _is_reached(self, layer: int, height: int) -> bool:
        return height <= layer - self._is_fa(layer)

    def _size(self, layer: int, height: int) -> int:
        return self._subtrees.sizes[height] if self._is_reached(layer, height) else 1

    def _starts(self, layer: int) -> dict[int, int]:
        """The first row of each height. The roots come last."""
        starts, start = {}, 0
        for height in self._heights(layer):
            starts[height] = start
            start += self._size(layer, height)
        return starts | {self._config.depth: start}

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    @cached_property
    def _inputs(self) -> Adjacency:
        return self._plan_inputs(self._subtrees.leaf_values, self._range(self._leaves))

    def _plan_inputs(self, leaf_values: Tensor, root_keys: Tensor) -> Adjacency:
        starts = self._starts(0)
        roots = starts[self._config.depth]
        entries = root_keys.new_zeros(roots + len(root_keys), 2)
        if 0 in starts:
            entries[: len(leaf_values)] = torch.stack([self._subtrees.leaf_keys, leaf_values], 1)
        entries[roots:, 0] = root_keys + 1
        entries[:, 1] += self._leaves + 1
        return graph_of([entries], 2 * (self._leaves + 1))

    def _rows(self, layer: int, height: int, numbers: Tensor) -> Tensor:
        """The rows of these subtrees after `layer`."""
        start = self._starts(layer)[height]
        if self._is_reached(layer, height):
            return start + numbers
        return torch.full_like(numbers, start)

    def _below_roots(self, layer: int) -> tuple[Lower, int, Tensor]:
        """The hop below the roots, their first earlier row, and each permutation's sources."""
        blocks = []
        for height in self._heights(layer):
            size = self._size(layer, height)
            sources = [self._rows(layer - 1, height, self._range(size).unsqueeze(1))]
            if height > 0 and not self._is_fa(layer):
                children = self._subtrees.children[height][:size]
                sources.append(self._rows(layer - 1, height - 1, children))
            blocks.append(torch.cat(sources, 1))
        depth, numbers = self._config.depth, self._subtrees.numbers
        heights = range(depth) if self._is_fa(layer) else [depth - 1]
        heard = [self._rows(layer - 1, height, numbers[height]) for height in heights]
        return Lower(blocks), self._starts(layer - 1)[depth], torch.cat(heard, 1)

    def _hop(self, layer: int, batch: _Batch) -> Hop:
        if layer not in self._fixed:
            self._fixed[layer] = self._below_roots(layer)
        lower, start, heard = self._fixed[layer]
        permutations, own, old_roots = batch.permutations, batch.keys, self._leaves
        if self._has_own_roots(layer - 1):
            own, old_roots = self._range(len(own)), len(own)
        elif not self._has_own_roots(layer):
            own = self._range(self._leaves)
            permutations = torch.zeros_like(own)  # Any will do: the children are still all alike.
        roots = torch.cat([start + own.unsqueeze(1), heard.index_select(0, permutations)], 1)
        fa = self._config.fa if self._is_fa(layer) else "none"
        return Hop(lower, roots, start + old_roots, fa)

    def _count_nodes(self, batch: _Batch) -> Sequence[Tensor]:
        examples = len(batch.keys)
        if examples not in self._counted:
            self._counted[examples] = self._plan_counts(examples)
        constants, places, sizes = self._counted[examples]
        occurrences = self._subtrees.occurrences(batch.permutations)
        table = torch.cat([occurrences, tally(batch.keys, self._leaves), constants])
        return table.to(self._dtype).index_select(0, places).split_with_sizes(sizes)

    def _plan_counts(self, examples: int) -> tuple[Tensor, Tensor, list[int]]:
        """The counts that every batch has, each row's place in the table, and each layer's rows.

        The table has the counts of the subtrees, then of the keys, then those constants.
        """
        *starts, first_key = itertools.accumulate(self._subtrees.sizes, initial=0)
        first_constant, constants, layers = first_key + self._leaves, [], []

        def constant(count: int, rows: int) -> Tensor:
            constants.append(torch.full((1,), count, device=self._device))
            return torch.full((rows,), first_constant + len(constants) - 1, device=self._device)

        for layer in range(1, self._config.num_layers + 1):
            places = [
                starts[height] + self._range(self._size(layer, height))
                if self._is_reached(layer, height)
                else constant(examples * self._subtrees.numbers[height].size(1), 1)
                for height in self._heights(layer)
            ]
            if self._has_own_roots(layer):
                is_for_all = self._is_fa(layer) and self._config.fa == "all"
                places.append(constant(self._nodes if is_for_all else 1, examples))
            else:
                places.append(first_key + self._range(self._leaves))
            layers.append(torch.cat(places))
        table = torch.cat([self._range(0), *constants])
        return table, torch.cat(layers), list(map(len, layers))


class FewTreesPlanner(Planner):
    """Plans batches that are `size` runs of examples, each run with one permutation.

    Each run has its own subtrees, so only the inputs and the roots change between batches. Few
    permutations have little in common, and finding it would take longer than it saves.
    """

    def __init__(
        self, config: TreeConfig, values: Tensor, dtype: torch.dtype, counts: bool, size: int
    ) -> None:
        places = torch.arange(size * values.size(1), device=values.device).view(size, -1)
        super().__init__(config, places, dtype, counts)
        self._values = values

    def plan(self, permutations: Tensor, keys: Tensor) -> Plan:
        permutations, run_of = permutations.unique_consecutive(return_inverse=True)
        inputs = self._plan_inputs(self._leaf_values(permutations), self._range(self._leaves))
        return Plan(inputs, *self._plan_layers(_Batch(run_of, keys)))

    def _leaf_values(self, permutations: Tensor) -> Tensor:
        return self._values.index_select(0, permutations).take(self._subtrees.leaf_values)


class SmallBatchPlanner(FewTreesPlanner):
    """Gives each of `size` examples its own subtrees and root, so that only the inputs change."""

    def __init__(
        self, config: TreeConfig, values: Tensor, dtype: torch.dtype, counts: bool, size: int
    ) -> None:
        super().__init__(config, values, dtype, counts, size)
        examples = self._range(size)  # No layer reads their keys.
        self._layers = self._plan_layers(_Batch(examples, torch.zeros_like(examples)))

    def plan(self, permutations: Tensor, keys: Tensor) -> Plan:
        return Plan(self._plan_inputs(self._leaf_values(permutations), keys), *self._layers)

    def _has_own_roots(self, layer: int) -> bool:
        return True
