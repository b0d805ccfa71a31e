from dataclasses import asdict, dataclass, replace
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.errors import check_choice, check_range
from oversquash_ext.experiments._relational.config import NAMES, RelationalConfig
from oversquash_ext.training._run import departures, without_defaults

FRACTIONS = {"fa-25": 0.25, "fa-50": 0.5, "fa-75": 0.75}
WITH_FA = ("fa", "all-fa", "two-fa", "penultimate-fa", *FRACTIONS)
SCHEDULES = ("constant", "cosine")
VARIANTS = ("base", "ten-layers", "double-width", *WITH_FA)

# Layers, activation, dropout, LayerNorm between the layers, optimiser, learning rate.
_PUBLISHED = {
    "ggnn": (6, "relu", 0.0, True, "rmsprop", 8.471209461829375e-4),
    "rgcn": (8, "leaky_relu", 0.0, True, "rmsprop", 5.720408870458782e-4),
    "rgat": (8, "elu", 0.1, False, "rmsprop", 5.800837190772856e-4),
    "rgin": (6, "elu", 0.1, False, "rmsprop", 7.00776770702023e-4),
    "film": (8, "elu", 0.1, True, "rmsprop", 6.654723503723253e-4),
    "mlp0": (8, "relu", 0.1, True, "rmsprop", 5.072060718321982e-4),
    "mlp1": (8, "gelu", 0.1, False, "adam", 6.482335154980316e-4),
}
_SMALLER: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {"width": 64, "batch_nodes": 2500, "epochs": 40}
    | {"max_train": 20_000, "max_held_out": 2000},
    "smoke": {"width": 16, "batch_nodes": 500, "epochs": 2, "max_train": 100, "max_held_out": 40},
}


@dataclass(frozen=True)
class QM9Config(RelationalConfig):
    """A QM9 run. `layers` and `width` are the base model's, which a variant may change."""

    targets: tuple[str, ...]
    variant: str
    divide_by_size: bool  # The readout sees the final states over the molecule's atoms.
    schedule: str = "constant"  # Of the learning rate.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("variant", self.variant, VARIANTS)
        check_choice("schedule", self.schedule, SCHEDULES)
        if self.variant == "penultimate-fa":
            check_range("layers", self.layers, 2)

    @property
    def hidden_size(self) -> int:
        return 2 * self.width if self.variant == "double-width" else self.width

    @property
    def is_adjacent(self) -> list[bool]:
        """For each layer, whether it is fully adjacent."""
        count = {"ten-layers": 10, "two-fa": self.layers + 1}.get(self.variant, self.layers)
        from_end = {"all-fa": range(1, count + 1), "two-fa": (1, 2), "penultimate-fa": (2,)}
        chosen = from_end.get(self.variant, (1,) if self.variant in WITH_FA else ())
        return [count - place in chosen for place in range(count)]

    @property
    def record(self) -> Record:
        return without_defaults(self) | {"targets": list(self.targets)}

    def departures(self) -> list[str]:
        paper = preset("paper", self.model, self.variant, self.targets)
        found = departures(asdict(self), asdict(paper), free=["seed", "max_train", "max_held_out"])
        if len(self.targets) > 1:
            found.append(f"{len(self.targets)} targets together (paper: one at a time)")
        return found


def preset(
    name: str, model: str, variant: str, targets: tuple[str, ...], **changes: Any
) -> QM9Config:
    check_choice("model", model, NAMES)
    layers, activation, dropout, layer_norm, optimizer, learning_rate = _PUBLISHED[model]
    paper = QM9Config(
        model=model,
        layers=layers,
        width=128,
        activation=activation,
        dropout=dropout,
        residual_every=2,
        dense_every=32,
        layer_norm=layer_norm,
        optimizer=optimizer,
        learning_rate=learning_rate,
        batch_nodes=30_000 if variant in WITH_FA else 50_000,
        epochs=10_000,
        patience=25,
        precision="float32",
        seed=1,
        targets=targets,
        variant=variant,
        divide_by_size=variant in WITH_FA,
        max_train=None,
        max_held_out=None,
    )
    return replace(paper, **_SMALLER[name] | changes)
