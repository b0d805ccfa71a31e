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

    def occurrences(self, permutations: Tensor) -> list[Tensor]:
        """How often each subtree occurs in these permutations, which may repeat."""
        ones = torch.ones_like(permutations)
        uses = ones.new_zeros(len(self.numbers[0])).index_add_(0, permutations, ones)
        return [
            uses.new_zeros(size).index_add_(
                0, numbers.flatten(), uses.repeat_interleave(numbers.size(1))
            )
            for size, numbers in zip(self.sizes, self.numbers, strict=True)
        ]
