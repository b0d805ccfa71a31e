"""The least time that the hardware allows, from a copy and a matrix product timed beside ours."""

from dataclasses import dataclass

import torch

MATRIX_SIDE = {"cpu": 2048, "cuda": 8192}


@dataclass(frozen=True)
class Cost:
    """What no kernel can avoid, and the share of that limit to aim for on the CPU."""

    bytes: int
    operations: int = 0
    target: float | None = None

    def yardsticks(self, device):
        """Work to time in turns with the entrants. The copies are as large, so they cache alike."""
        source = torch.ones(self.bytes // 8, device=device)
        buffer = torch.empty_like(source)
        found = {"copy": lambda: buffer.copy_(source), "fresh copy": source.clone}
        if self.operations:
            a, b, out = torch.randn(3, *[MATRIX_SIDE[device]] * 2, device=device)
            found["product"] = lambda: torch.mm(a, b, out=out)
        return found

    def limit(self, seconds, device):
        """The least seconds, and what sets them, from the `seconds` of each yardstick."""
        moving = min(seconds["copy"], seconds["fresh copy"])
        computing = seconds.get("product", 0) * self.operations / (2 * MATRIX_SIDE[device] ** 3)
        return max((moving, "bytes"), (computing, "operations"))


def traffic(inputs, out, indices, *, backward=False, linear=False):
    """Bytes, if a pass touches each tensor once. `indices` counts a pass's 32-bit numbers.

    Backward reads the upstream gradient and writes one for each input. Unless the op is `linear`,
    it also reads the inputs again.
    """
    given = sum(tensor.nbytes for tensor in inputs)
    forward = given + out.nbytes + 4 * indices
    return 2 * forward + (0 if linear else given) if backward else forward
