import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from oversquash_ext._common.seeds import seeded_generator
from oversquash_ext.experiments.tree._config import TreeConfig


@dataclass(frozen=True)
class TreeData:
    """The examples. With L leaves, example e has the permutation e // L and the key e % L + 1."""

    values: Tensor  # [permutations, L], each row a permutation of 1..L.
    train: Tensor
    test: Tensor

    def labels(self, examples: Tensor) -> Tensor:
        return self.values.view(-1)[examples]


def generate(config: TreeConfig, device: torch.device) -> TreeData:
    generator = seeded_generator(config.seed, "data")
    leaves, count = config.leaves, config.permutations
    if leaves <= 8:  # Few enough to draw without repeats.
        every = torch.tensor(list(itertools.permutations(range(leaves))))
        values = every[torch.randperm(len(every), generator=generator)[:count]]
    else:
        values = torch.stack([torch.randperm(leaves, generator=generator) for _ in range(count)])

    # A label occurs once in each permutation, so its examples fill one row here.
    shuffled = torch.randperm(values.numel(), generator=generator)
    by_label = shuffled[values.view(-1)[shuffled].argsort(stable=True)].view(leaves, count)
    parts = by_label.tensor_split([config.trained_per_label], 1)
    train, test = (part.flatten().to(device) for part in parts)
    return TreeData((values + 1).to(device), train, test)
