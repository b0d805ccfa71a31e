"""What the tests of torch_scatter, and of packages built on it, import from it."""

from typing import Any

import torch

reductions = ["sum", "add", "mean", "min", "max"]
grad_dtypes = [torch.float32, torch.float64]
dtypes = [torch.float16, torch.bfloat16, *grad_dtypes, torch.int32, torch.int64]
devices = [torch.device(name) for name in ["cpu", "cuda:0"][: 1 + torch.cuda.device_count()]]


def tensor(x: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
    if x is None:
        return None
    return torch.tensor(x).to(device, dtype)
