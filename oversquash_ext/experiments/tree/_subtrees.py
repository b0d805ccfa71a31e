import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


class Subtrees:
    """The distinct subtrees below the roots of some permutations, height by height from 0.

    Edges point to the root, so the subtree of a node decides all its states.
    """

    def __init__(self, values: Tensor, arities: Sequence[int]) -> None:
        count, leaves = values.shape
        keys = torch.arange(1, leaves + 1, device=values.device)
        base = int(values.max()) + 1
        pairs, numbers = (keys * base + values).unique(return_inverse=True)
        self.leaf_keys, self.leaf_values = pairs // base, pairs % base
        self.sizes = [len(pairs)]
        # [permutations, nodes at that height]: the number of each node's subtree.
        self.numbers = [numbers]
        # [subtrees, arity]: the numbers of each subtree's children.
        self.children = [numbers.new_empty(len(pairs), 0)]
        for arity in arities[:-1]:
            below = self.sizes[-1]
            if arity == 1:
                children = torch.arange(below, device=values.device).unsqueeze(1)
            else:
                left, right = numbers.view(count, -1, 2).unbind(2)
                pairs, numbers = (left * below + right).unique(return_inverse=True)
                children = torch.stack([pairs // below, pairs % below], 1)
            self.sizes.append(len(children))
            self.numbers.append(numbers)
            self.children.append(children)
        starts = itertools.accumulate(self.sizes, initial=0)
        # [permutations, nodes below the root], numbered through all heights.
        self._all = torch.cat([*map(torch.add, self.numbers, starts)], 1)

    def occurrences(self, permutations: Tensor) -> Tensor:
        """How often each subtree of each height in turn occurs in these permutations."""
        uses = tally(permutations, len(self._all)).unsqueeze(1).expand_as(self._all)
        return uses.new_zeros(sum(self.sizes)).scatter_add_(0, self._all.view(-1), uses.flatten())


def tally(numbers: Tensor, size: int) -> Tensor:
    """`bincount`, without making the host wait for a GPU."""
    return numbers.new_zeros(size).scatter_add_(0, numbers, torch.ones_like(numbers))
