import torch
from torch import Tensor


def typed_linear(x: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    runs = (x if nodes is None else x[nodes]).split(ptr.diff().tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(runs, weight, strict=True)])
