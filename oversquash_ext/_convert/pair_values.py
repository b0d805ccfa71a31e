"""The weight, features and relation that all pairs get in place of the real edges' own."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.plans import adapter_of
from oversquash_ext.graph._checks import as_count
from oversquash_ext.graph._transfers import upload

EDGE_ARGUMENTS = ("edge_weight", "edge_attr", "edge_type")


@dataclass(frozen=True)
class PairValues:
    """What the user chose. None stands for the default."""

    edge_weight: float | None
    edge_attr: float | Tensor | None
    edge_type: int | None
    max_pairs: int
    attr_has_fractions: bool

    @classmethod
    def checked(
        cls, edge_weight: Any, edge_attr: Any, edge_type: Any, max_pairs: Any
    ) -> "PairValues":
        if edge_weight is not None:
            if not isinstance(edge_weight, numbers.Real):
                raise TypeError(f"edge_weight must be a number, not {type(edge_weight).__name__}")
            edge_weight = float(edge_weight)
            if not 0 < edge_weight < math.inf:
                raise ValueError(f"edge_weight must be positive and finite, not {edge_weight}")
        if isinstance(edge_attr, (list, tuple)):
            edge_attr = torch.tensor(edge_attr, dtype=torch.float64)
        if isinstance(edge_attr, Tensor):
            if edge_attr.dim() > 1:
                raise ValueError(
                    f"edge_attr is one vector for all pairs, but has shape {list(edge_attr.shape)}"
                )
        elif isinstance(edge_attr, numbers.Real):
            edge_attr = float(edge_attr)
        elif edge_attr is not None:
            raise TypeError(
                f"edge_attr must be a number or a vector, not {type(edge_attr).__name__}"
            )
        edge_type = None if edge_type is None else as_count(edge_type, "edge_type")
        fractions = edge_attr is not None and bool((torch.as_tensor(edge_attr) % 1).any())
        return cls(edge_weight, edge_attr, edge_type, as_count(max_pairs, "max_pairs"), fractions)

    def chosen(self) -> list[str]:
        return [name for name in EDGE_ARGUMENTS if getattr(self, name) is not None]

    def attr_is_zero(self) -> bool:
        return not isinstance(self.edge_attr, Tensor) and not self.edge_attr

    def attr_row(self, layer: Any, given: Tensor | None, x: Tensor) -> Tensor:
        """[1, ...], shaped and typed as a row of the `given` features, if there are any."""
        value = 0.0 if self.edge_attr is None else self.edge_attr
        is_vector = isinstance(value, Tensor) and value.dim() == 1
        if given is not None:
            shape = tuple(given.shape[1:])
        elif isinstance(value, Tensor) and is_vector:
            shape = tuple(value.shape)
        else:
            width = adapter_of(layer).edge_width(layer, x.size(-1))
            if width is None or width < 0:
                raise ValueError(
                    f"{type(layer).__name__} does not state the width of its edge features. Give "
                    "those of the pairs as a vector: edge_attr=torch.zeros(width)."
                )
            shape = (width,)
        like = x if given is None else given
        if self.attr_has_fractions and not like.is_floating_point():
            raise ValueError(
                f"the real edges have integer features, so edge_attr cannot be {value}"
            )
        if not isinstance(value, Tensor):
            return torch.full((1, *shape), value, dtype=like.dtype, device=like.device)
        if is_vector and value.size(0) != (shape[-1] if shape else 1):
            raise ValueError(
                f"edge_attr for the pairs has {value.size(0)} entries, but each real edge has "
                f"features of shape {list(shape)}"
            )
        return upload(value, like.device).to(like.dtype).expand(1, *shape)
