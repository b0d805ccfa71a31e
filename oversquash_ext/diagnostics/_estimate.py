from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

from oversquash_ext._topology.partition import Floats


class Estimate(NamedTuple):
    """Two tensors of one shape. `error` is 0 where `value` is exact; each function defines it."""

    value: Tensor
    error: Tensor


def half_interval(variance: Any, drawn: Any, population: Any = np.inf) -> Floats:
    """Half the 95% interval of a sample's mean. `variance` is the sample's, divided by `drawn`."""
    freedom, unseen = np.maximum(drawn - 1, 1), 1 - drawn / np.maximum(population, 1)
    return stdtrit(freedom, 0.975) * np.sqrt(np.maximum(variance, 0) * unseen / freedom)
