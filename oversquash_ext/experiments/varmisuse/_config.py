from dataclasses import asdict, dataclass, replace
from typing import Any

from oversquash_ext._common.errors import UserError, check_choice
from oversquash_ext.experiments._relational.config import NAMES, NEVER, RelationalConfig
from oversquash_ext.training._run import departures

# What the last layer gets: the authors' star into the slot, or all pairs, in place of one type of
# edge; or only all pairs, in place of every type.
FA_KINDS = ("none", "star", "all", "only")

_COLUMNS = (
    "layers",
    "width",
    "activation",
    "dropout",
    "residual_every",
    "dense_every",
    "layer_norm",
    "self_loops",
    "batch_nodes",
    "scale_learning_rate",
)
_PUBLISHED = {
    "ggnn": (6, 96, "tanh", 0.2, NEVER, NEVER, False, False, 100_000, False),
    "rgcn": (10, 128, "relu", 0.1, NEVER, NEVER, False, True, 75_000, False),
    "rgat": (8, 96, "tanh", 0.1, NEVER, NEVER, False, True, 50_000, True),
    "rgin": (6, 128, "relu", 0.2, 2, 1, True, True, 50_000, True),
    "film": (10, 128, "relu", 0.2, 2, 1, False, True, 60_000, False),
    "mlp0": (8, 128, "gelu", 0.1, 2, 1, True, False, 50_000, True),
    "mlp1": (10, 128, "gelu", 0.1, 2, 1, True, False, 45_000, True),
}
_SMALLER: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {
        "layers": 4,
        "width": 32,
        "learning_rate": 2e-3,
        "scale_learning_rate": False,
        "batch_nodes": 6000,
        "epochs": 6,
        "first_kept_epoch": 1,
    },
    "smoke": {"layers": 2, "width": 16, "batch_nodes": 4000, "epochs": 2}
    | {"max_train": 60, "max_held_out": 20},
}


@dataclass(frozen=True)
class VarMisuseConfig(RelationalConfig):
    fa: str
    self_loops: bool
    scale_learning_rate: bool  # By the graphs in the batch, over 30.
    first_kept_epoch: int  # No earlier epoch is kept as the best, or counts against the patience.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("fa", self.fa, FA_KINDS)
        if self.fa == "only" and self.model in ("rgcn", "rgin"):
            raise UserError(
                f"over all pairs alone, {NAMES[self.model]} gives every candidate the same state. "
                "Use --fa all, which keeps the other edges"
            )

    def departures(self) -> list[str]:
        paper = preset("paper", self.model, fa="none" if self.fa == "none" else "star")
        return departures(asdict(self), asdict(paper), free=["seed"])


def preset(name: str, model: str, **changes: Any) -> VarMisuseConfig:
    check_choice("model", model, NAMES)
    own: dict[str, Any] = dict(zip(_COLUMNS, _PUBLISHED[model], strict=True))
    paper = VarMisuseConfig(
        model=model,
        optimizer="adam",
        learning_rate=1.5e-4,
        epochs=10_000,
        patience=5,
        precision="float32",
        seed=1,
        max_train=None,
        max_held_out=None,
        fa="none",
        first_kept_epoch=8 if model == "rgcn" else 1,
        **own,
    )
    return replace(paper, **_SMALLER[name] | changes)
