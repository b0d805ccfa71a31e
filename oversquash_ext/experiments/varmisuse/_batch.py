"""Joins samples into the graphs that the layers run on."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oversquash_ext._data.varmisuse.samples import CANDIDATES, STORED_TYPES, USES_SUBTOKEN, Sample
from oversquash_ext.experiments.varmisuse._config import VarMisuseConfig
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._transfers import upload

_FORWARD_TYPES = USES_SUBTOKEN + 1  # Their reverses follow, and then the loops.
_LOOP = 2 * _FORWARD_TYPES
_BORROWED = STORED_TYPES.index("GuardedByNegation")  # The type that carries the edges of FA.


class ProgramBatch(NamedTuple):
    """A batch of samples. The last layer's only targets are the slots and the candidates."""

    characters: Tensor
    labels: Tensor
    edges: Adjacency
    wanted: Tensor  # The slots and the candidates.
    last_edges: Adjacency  # From the nodes to the places in `wanted`.
    scored: Tensor  # [graphs, 1 + CANDIDATES]: places in `wanted`, as in `Sample.scored`, or -1.


def relation_counts(config: VarMisuseConfig) -> list[int]:
    count = _LOOP + config.self_loops
    return [count] * (config.layers - 1) + [1 if config.fa == "only" else count]


def join(samples: Sequence[Sample], config: VarMisuseConfig, device: torch.device) -> ProgramBatch:
    firsts = np.cumsum([0, *(len(sample.labels) for sample in samples)])
    first_rows = np.cumsum([0, *(len(sample.characters) for sample in samples)])
    nodes, placed = int(firsts[-1]), list(zip(samples, firsts, strict=False))
    forward = np.concatenate([s.edges + np.array([first, first, 0]) for s, first in placed])
    loops = np.arange(nodes if config.self_loops else 0)
    reverse = forward[:, [1, 0, 2]] + np.array([0, 0, _FORWARD_TYPES])
    edges = np.concatenate([forward, reverse, _typed(loops, loops, _LOOP)])

    wanted = np.unique(np.concatenate([sample.scored + first for sample, first in placed]))
    place = np.full(nodes, -1)
    place[wanted] = np.arange(len(wanted))
    scored = np.full((len(samples), 1 + CANDIDATES), -1)
    for row, (sample, first) in zip(scored, placed, strict=True):
        row[: len(sample.scored)] = place[sample.scored + first]

    last = edges[place[edges[:, 1]] >= 0]
    if config.fa != "none":
        kept = last[:0] if config.fa == "only" else last[last[:, 2] != _BORROWED]
        last = np.concatenate([kept, *(_fa_edges(*own, config.fa) for own in placed)])
    last[:, 1] = place[last[:, 1]]

    def moved(array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), device)

    def graph(rows: np.ndarray, targets: int, types: int) -> Adjacency:
        """The edges come from files, so they are checked: here, where the host need not wait."""
        columns = torch.from_numpy(np.ascontiguousarray(rows.T))
        built = Adjacency(columns[:2], (nodes, targets), edge_type=columns[2], num_types=types)
        return built._moved(partial(upload, device=device))

    labels = [sample.labels + row for sample, row in zip(samples, first_rows, strict=False)]
    return ProgramBatch(
        moved(np.concatenate([sample.characters for sample in samples])),
        moved(np.concatenate(labels)),
        graph(edges, nodes, _LOOP + config.self_loops),
        moved(wanted),
        graph(last, len(wanted), relation_counts(config)[-1]),
        moved(scored),
    )


def _fa_edges(sample: Sample, first: int, kind: str) -> np.ndarray:
    sources, targets = np.arange(len(sample.labels)), np.unique(sample.scored)
    if kind == "star":
        sources, targets = np.delete(sources, sample.off_star), sample.scored[:1]
    ends = (end.ravel() + first for end in np.meshgrid(sources, targets))
    return _typed(next(ends), next(ends), 0 if kind == "only" else _BORROWED)


def _typed(sources: np.ndarray, targets: np.ndarray, kind: int) -> np.ndarray:
    return np.column_stack([sources, targets, np.full(len(sources), kind)])
