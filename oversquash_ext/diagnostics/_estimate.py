from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

from oversquash_ext._topology.partition import Floats


class Estimate(NamedTuple):
    """A measure and how far off it may be.

    Attributes:
        value: the measure, in the shape that its function states.
        error: of the same shape. It is 0 where `value` is exact; each function defines it.

    Examples:
        >>> path = torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> value, error = ox.diagnostics.diameter(path, 4)
        >>> value.tolist(), error.tolist()
        ([3.0], [0.0])
    """

    value: Tensor
    error: Tensor


def half_interval(
    variance: Any, drawn: Any, population: Any = np.inf, unseen: Any = 0, witnesses: Any = np.inf
) -> Floats:
    """Half the 95% interval of a sample's mean. `variance` is the sample's, divided by `drawn`.

    Args:
        unseen: how far off a rare member may lie. One time in twenty, a sample misses all of a
            share 3 / `drawn`, so even a sample without any spread is not exact.
        witnesses: how many of the drawn carry the result, if not all do.
    """
    count = np.maximum(np.minimum(drawn, witnesses), 2)
    spread = stdtrit(count - 1, 0.975) * np.sqrt(np.maximum(variance, 0) / drawn / (1 - 1 / count))
    return np.sqrt(1 - drawn / population) * np.maximum(spread, 3 * np.abs(unseen) / drawn)
