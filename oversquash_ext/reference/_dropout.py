"""The kernels' dropout mask. See csrc/common/dropout.h."""

import torch
from torch import Tensor

_WORD = 2**32 - 1
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def threefry(a: Tensor, b: Tensor, key0: Tensor, key1: Tensor) -> Tensor:
    """The first word of Threefry-2x32-13. Each word is held in an int64."""
    keys = (key0, key1, key0 ^ key1 ^ 0x1BD11BDA)
    for step in range(13):
        if step % 4 == 0:
            a = a + keys[step // 4 % 3]
            b = (b + keys[(step // 4 + 1) % 3] + step // 4) & _WORD
        a = (a + b) & _WORD
        turn = _ROTATIONS[step % 8]
        b = ((b << turn | b >> (32 - turn)) & _WORD) ^ a
    return a


def keeps(seed: Tensor, first: Tensor, second: Tensor, heads: int, rate: float) -> Tensor:
    """Whether each of [pairs, heads] survives. `first` and `second` are the pairs' counters."""
    key = seed.long() & _WORD
    head = torch.arange(heads, device=seed.device)
    bits = threefry(first.unsqueeze(1), second.unsqueeze(1), key[0], key[1] ^ head)
    return bits >= min(int(rate * 2**32), _WORD)
