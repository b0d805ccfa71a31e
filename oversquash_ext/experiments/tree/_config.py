import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError, check_choice, check_range
from oversquash_ext.training._run import departures, without_defaults
from oversquash_ext.training._task import PRECISIONS

TYPES = ("ggnn", "gat", "gin", "gcn")
FA_KINDS = ("none", "all", "root")
SCHEDULES = ("plateau", "cosine")
SHUFFLES = ("examples", "permutations")
HEADS = 4
MAX_DEPTH = 12
MAX_WIDTH = 4096
MAX_EXAMPLES = 32_000


@dataclass(frozen=True)
class TreeConfig:
    type: str
    depth: int  # From a leaf to the root.
    chain: bool  # The control: a tree of depth 2, joined to the root by a chain.
    fa: str  # The last layer's edges: "all" pairs, or all nodes to the "root".
    dim: int
    num_layers: int
    activation: bool
    residual: bool
    layer_norm: bool
    unroll: bool  # All layers share one convolution's weights.
    max_permutations: int
    train_fraction: float
    batch_size: int
    accum_grad: int  # Batches in a step.
    learning_rate: float
    max_epochs: int
    eval_every: int  # Epochs in a round.
    patience: int  # In rounds.
    stop: str  # Whose accuracy decides: "train" or "test".
    precision: str
    seed: int
    schedule: str = "plateau"  # Of the learning rate.
    shuffle: str = "examples"  # Or "permutations", each with all its training examples.

    def __post_init__(self) -> None:
        check_choice("type", self.type, TYPES)
        check_choice("fa", self.fa, FA_KINDS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("shuffle", self.shuffle, SHUFFLES)
        check_choice("stop", self.stop, ("train", "test"))
        check_choice("precision", self.precision, PRECISIONS)
        check_range("depth", self.depth, 2 if self.chain else 1, MAX_DEPTH)
        check_range("dim", self.dim, 1, MAX_WIDTH)
        check_range("num_layers", self.num_layers, 1, 64)
        check_range("max_permutations", self.max_permutations, 1, MAX_EXAMPLES)
        check_range("eval_every", self.eval_every, 1, 10**9)
        check_range("train_fraction", self.train_fraction, 0, 1)
        check_range("learning_rate", self.learning_rate, 0, 1e30)
        for name in ("batch_size", "accum_grad", "max_epochs", "patience"):
            check_range(name, getattr(self, name), 1, 10**9)
        if self.type == "gat" and self.dim % HEADS:
            raise UserError(f"dim must be a multiple of GAT's {HEADS} heads, not {self.dim}")
        if not 0 < self.trained_per_label < self.permutations:
            raise UserError(
                f"train_fraction {self.train_fraction} of {self.permutations} examples a label "
                f"leaves none for {'testing' if self.trained_per_label else 'training'}"
            )
        self._check_size()

    def _check_size(self) -> None:
        examples = self.permutations * self.leaves
        in_round = examples * min(self.eval_every, self.max_epochs)
        in_step = min(self.batch_size * self.accum_grad, in_round)
        for what, size, limit, flags in [
            ("examples × dim", examples * self.dim, 2**25, "--dim or --max-permutations"),
            ("a round's examples", in_round, 2**28, "--eval-every"),
            (
                "a step's examples × (leaves + dim)",
                in_step * (self.leaves + self.dim),
                2**25,
                "--batch-size",
            ),
        ]:
            if size > limit:
                raise UserError(
                    f"{what} come to {size:,}, above the limit of {limit:,}; lower {flags}"
                )

    @property
    def leaves(self) -> int:
        return math.prod(self.arities)

    @property
    def nodes(self) -> int:
        return sum(math.prod(self.arities[height:]) for height in range(self.depth + 1))

    @property
    def permutations(self) -> int:
        every = math.factorial(min(self.leaves, 16))
        return min(self.max_permutations, every, MAX_EXAMPLES // self.leaves)

    @property
    def trained_per_label(self) -> int:
        return math.floor(round(self.train_fraction * self.permutations, 9))

    @property
    def arities(self) -> tuple[int, ...]:
        """The number of children of a node at each height from 1 up to the root's."""
        branching = 2 if self.chain else self.depth
        return (2,) * branching + (1,) * (self.depth - branching)

    @property
    def record(self) -> Record:
        return without_defaults(self)

    def departures(self) -> list[str]:
        paper = preset("paper", self.type, self.depth, self.chain)
        return departures(asdict(self), asdict(paper), free=["seed"])


def preset(name: str, type: str, depth: int, chain: bool = False, **changes: Any) -> TreeConfig:
    branching = 2 if chain else depth
    batch_size, accum_grad = (64 if branching <= 3 else 1024), 1
    if branching >= 7:
        accum_grad = (2 if type in ("gin", "ggnn") else 1) * (1 if branching == 7 else 2)
        batch_size = 2048 // accum_grad
    paper = TreeConfig(
        type=type,
        depth=depth,
        chain=chain,
        fa="none",
        dim=32,
        num_layers=depth + 1,
        activation=type in ("gcn", "gin"),
        residual=type != "ggnn",
        layer_norm=type != "ggnn",
        unroll=False,
        max_permutations=1000,
        train_fraction=0.8,
        batch_size=batch_size,
        accum_grad=accum_grad,
        learning_rate=1e-3,
        max_epochs=50_000,
        eval_every=1000 if branching <= 2 else 100,
        patience=20,
        stop="train",
        precision="float32",
        seed=11,
    )
    smaller: dict[str, dict[str, Any]] = {
        "paper": {},
        "quick": {
            "eval_every": paper.eval_every // 10,
            "max_epochs": paper.eval_every * 2,
            "max_permutations": min(max(8000 // paper.leaves, 5), 1000),
        },
        "smoke": {"eval_every": 2, "max_epochs": 6, "max_permutations": 10},
    }
    return replace(paper, **smaller[name] | changes)
