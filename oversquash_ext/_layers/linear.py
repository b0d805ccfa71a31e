"""Linear maps as PyG's layers make them: an input width of -1 is found at the first call."""

import torch


class _GlorotLinear(torch.nn.Linear):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.xavier_uniform_(self.weight)


class _LazyGlorotLinear(torch.nn.LazyLinear, _GlorotLinear):
    cls_to_become = _GlorotLinear

    def reset_parameters(self) -> None:
        if self.in_features > 0 and not self.has_uninitialized_params():
            _GlorotLinear.reset_parameters(self)


GLOROT_LINEARS = (_GlorotLinear, _LazyGlorotLinear)


def linear(
    in_channels: int, out_channels: int, *, bias: bool, glorot: bool = False
) -> torch.nn.Linear:
    if in_channels == -1:
        return (_LazyGlorotLinear if glorot else torch.nn.LazyLinear)(out_channels, bias)
    return (_GlorotLinear if glorot else torch.nn.Linear)(in_channels, out_channels, bias)
