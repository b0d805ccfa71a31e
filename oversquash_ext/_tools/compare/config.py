from dataclasses import dataclass
from typing import NamedTuple

from oversquash_ext._common.errors import UserError, check_range

BASE = "plain"
REWIRINGS = ("fosr", "sdrf", "expander")
NAMES = {
    BASE: "plain",
    "deeper": "deeper",
    "wider": "wider",
    "fa": "FA",
    "fa-mean": "FA, mean",
    "fa-beside": "FA beside",
    "fa-all": "all FA",
    "fa-beside-all": "all FA beside",
    "virtual-node": "virtual node",
    "fosr": "FoSR",
    "sdrf": "SDRF",
    "expander": "expander",
    "gps": "GPS",
}
GIN_ONLY = ("deeper", "wider", "gps")
GIN_DEFAULTS = (BASE, "deeper", "wider", "fa", "virtual-node", *REWIRINGS, "gps")
MODEL_DEFAULTS = (BASE, "fa", "fa-beside", "virtual-node", "fosr", "expander")
HEADS, WALK_STEPS = 4, 16


class FaForm(NamedTuple):
    is_mean: bool = False  # Each pair weighs 1/n.
    keeps_edges: bool = False  # Then no node is paired with itself.
    is_everywhere: bool = False


FA_FORMS = {
    "fa": FaForm(),
    "fa-mean": FaForm(is_mean=True),
    "fa-beside": FaForm(is_mean=True, keeps_edges=True),
    "fa-all": FaForm(is_mean=True, is_everywhere=True),
    "fa-beside-all": FaForm(is_mean=True, keeps_edges=True, is_everywhere=True),
}


def label_of(variant: str) -> str:
    return NAMES.get(variant, variant)


@dataclass(frozen=True)
class CompareConfig:
    variants: tuple[str, ...] = GIN_DEFAULTS
    seeds: int = 10
    epochs: int = 100
    layers: int = 4
    width: int = 64
    batch_size: int = 32
    learning_rate: float = 1e-3
    added_edges: int = 10
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("seeds", self.seeds, 1, 1000)
        check_range("epochs", self.epochs, 1)
        check_range("layers", self.layers, 1, 64)
        check_range("width", self.width, HEADS, 1024)
        check_range("batch_size", self.batch_size, 1, 2**31)
        check_range("added_edges", self.added_edges, 0, 10_000)
        check_range("learning_rate", self.learning_rate, 0)
        if self.learning_rate == 0:
            raise UserError("learning_rate must be above 0")
