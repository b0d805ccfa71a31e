"""The weight, features and relation that all pairs get in place of the real edges' own."""

import math
import numbers
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from oversquash_ext._compat.checkpoints import ASSIGNS
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS
from oversquash_ext.graph._checks import as_count
from oversquash_ext.graph._transfers import upload


class PairValues:
    """What the user chose for the pairs. None stands for the default.

    If `owner` holds the tensor `edge_attr`, it is looked up there at each call. So it follows
    `functional_call`, replicas and `load_state_dict(assign=True)`.
    """

    def __init__(
        self,
        owner: torch.nn.Module,
        edge_weight: Any,
        edge_attr: Any,
        edge_type: Any,
        max_pairs: Any,
    ) -> None:
        self.is_mean = isinstance(edge_weight, str) and edge_weight == "mean"
        is_number = not (edge_weight is None or self.is_mean)
        self.edge_weight = _checked_weight(edge_weight) if is_number else None
        self.edge_attr = None if edge_attr is None else _checked_features(edge_attr)
        self.edge_type = None if edge_type is None else as_count(edge_type, "edge_type")
        self.max_pairs = as_count(max_pairs, "max_pairs")
        self.has_fractions = self.edge_attr is not None and bool(
            (torch.as_tensor(self.edge_attr).detach().double() % 1).any()
        )
        self.attr_is_zero = not isinstance(self.edge_attr, Tensor) and not self.edge_attr
        members = chain(owner.named_parameters(), owner.named_buffers())
        self.attr_path = next((name for name, own in members if own is edge_attr), None)

    def chosen(self) -> list[str]:
        return [name for name in EDGE_ARGUMENTS if getattr(self, name) is not None]

    def guard(self, owner: torch.nn.Module) -> list[RemovableHandle]:
        """Refuses the loads that would part `owner` from another module's learned `edge_attr`."""
        if self.attr_path is not None or not isinstance(self.edge_attr, torch.nn.Parameter):
            return []
        return [owner.register_load_state_dict_pre_hook(_refuse_assigning)]

    def features_in(self, owner: torch.nn.Module) -> float | Tensor | None:
        return self.edge_attr if self.attr_path is None else attrgetter(self.attr_path)(owner)

    def weight_row(self, real: Tensor | None, like: Tensor) -> Tensor:
        """Returns [1, ...], shaped and typed as a row of the `real` weights, if there are any."""
        weight, shape = self.edge_weight or 1.0, () if real is None else real.shape[1:]
        is_as_real = real is not None and (real.is_floating_point() or weight % 1 == 0)
        return (real if real is not None and is_as_real else like).new_full((1, *shape), weight)

    def attr_row(
        self, layer: Any, chosen: float | Tensor | None, real: Tensor | None, like: Tensor
    ) -> Tensor:
        """Returns [1, ...], shaped and typed as a row of the `real` features, if there are any."""
        value, dtype = 0.0 if chosen is None else chosen, like.dtype if real is None else real.dtype
        length = value.size(0) if isinstance(value, Tensor) and value.dim() == 1 else None
        if real is not None:
            shape = tuple(real.shape[1:])
        else:
            shape = (_stated_width(layer, like.size(-1)) if length is None else length,)
            # PyG's own layers take only floats. A user's may look its features up in a table.
            is_integer = isinstance(value, Tensor) and not value.is_floating_point()
            if is_integer and not type(layer).__module__.startswith(
                ("torch_geometric.", "oversquash_ext.")
            ):
                dtype = value.dtype  # type: ignore[union-attr]
        if self.has_fractions and not dtype.is_floating_point:
            raise ValueError(
                f"the real edges have integer features, so edge_attr cannot be {value}"
            )
        if not isinstance(value, Tensor):
            return torch.full((1, *shape), value, dtype=dtype, device=like.device)
        if length is not None and length != (shape[-1] if shape else 1):
            raise ValueError(
                f"edge_attr for the pairs has {length} entries, but each real edge has features of "
                f"shape {list(shape)}"
            )
        return upload(value, like.device).to(dtype).expand(1, *shape)


def _refuse_assigning(owner: Any, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    if metadata.get(ASSIGNS) and not torch.__future__.get_swap_module_params_on_conversion():
        raise RuntimeError(
            f"The pairs of this {type(owner).__name__} take edge_attr from a parameter outside it, "
            "and would keep the old one. Load a fresh state_dict without assign=True."
        )


def _checked_weight(weight: Any) -> float:
    if not isinstance(weight, numbers.Real):
        raise TypeError(f"edge_weight must be a number or 'mean', not {weight!r}")
    if not 0 < float(weight) < math.inf:
        raise ValueError(f"edge_weight must be positive and finite, not {weight}")
    return float(weight)


def _checked_features(features: Any) -> float | Tensor:
    if isinstance(features, numbers.Real):
        return float(features)
    if isinstance(features, (list, tuple)):
        features = torch.tensor(features, dtype=torch.float64)
    if not isinstance(features, Tensor):
        raise TypeError(f"edge_attr must be a number or a vector, not {type(features).__name__}")
    if features.dim() > 1:
        raise ValueError(
            f"edge_attr is one vector for all pairs, but has shape {list(features.shape)}"
        )
    return features


def _stated_width(layer: Any, node_width: int) -> int:
    width = adapter_of(layer).edge_width(layer, node_width)
    if width is None or width < 0:
        raise ValueError(
            f"{type(layer).__name__} does not state the width of its edge features. Give those of "
            "the pairs as a vector: edge_attr=torch.zeros(width)."
        )
    return width
