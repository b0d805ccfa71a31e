import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from oversquash_ext.experiments.tree._config import MAX_EXAMPLES, TreeConfig
from oversquash_ext.training._errors import UserError
from oversquash_ext.training._task import seeded_generator


@dataclass(frozen=True)
class TreeData:
    """Example e has the permutation e // L and the key e % L + 1, for L leaves."""

    values: Tensor  # [permutations, L], each row a permutation of 1..L.
    train: Tensor
    test: Tensor

    def labels(self, examples: Tensor) -> Tensor:
        return self.values.view(-1)[examples]


def generate(config: TreeConfig, device: torch.device) -> TreeData:
    generator = seeded_generator(config.seed, "data")
    leaves = math.prod(config.arities)
    count = min(config.max_permutations, math.factorial(min(leaves, 16)), MAX_EXAMPLES // leaves)
    if leaves <= 8:  # Few enough to draw without repeats.
        every = torch.tensor(list(itertools.permutations(range(leaves))))
        values = every[torch.randperm(len(every), generator=generator)[:count]]
    else:
        values = torch.stack([torch.randperm(leaves, generator=generator) for _ in range(count)])

    # A label occurs once in each permutation, so its examples fill one row here.
    shuffled = torch.randperm(values.numel(), generator=generator)
    by_label = shuffled[values.view(-1)[shuffled].argsort(stable=True)].view(leaves, count)
    trained = math.floor(round(config.train_fraction * count, 9))
    if not 0 < trained < count:
        raise UserError(
            f"train_fraction {config.train_fraction} of each label's {count} examples leaves none "
            f"for {'testing' if trained else 'training'}"
        )
    train, test = (part.flatten().to(device) for part in by_label.tensor_split([trained], 1))
    return TreeData((values + 1).to(device), train, test)
