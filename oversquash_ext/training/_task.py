"""What an experiment brings to the loop, and how a run is carried out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.errors import check_range

PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
OUT_OF_TIME, DIVERGED = "time budget", "non-finite loss"


@dataclass(frozen=True)
class Settings:
    """Choices that may change when a run resumes. They are no part of its configuration."""

    device: str = "cpu"
    minutes: float | None = None  # Over all starts of the run.
    threads: int | None = None  # By default, as when the run last started.
    checkpoint_seconds: float = 30
    tensorboard: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        if self.minutes is not None:
            check_range("minutes", self.minutes, 0)
        if self.threads is not None:
            check_range("threads", self.threads, 1, 4096)
        check_range("checkpoint_seconds", self.checkpoint_seconds, 0)

    def after(self, seconds: float) -> "Settings":
        """The settings for a run's next training, once it has spent `seconds`."""
        if self.minutes is None:
            return self
        return replace(self, minutes=max(self.minutes - seconds / 60, 0))


@dataclass(frozen=True)
class EvenSteps:
    """Steps of one size. A batch is cut only when it is due: a period may have millions."""

    order: Tensor
    batch_size: int
    batches_per_step: int = 1

    def __len__(self) -> int:
        return -(-len(self.order) // (self.batch_size * self.batches_per_step))

    def __getitem__(self, step: int) -> Sequence[Tensor]:
        size = self.batch_size * self.batches_per_step
        start = range(0, len(self.order), size)[step]
        return self.order[start : start + size].split(self.batch_size)


# For each optimiser step of a period, the example numbers of each of its batches.
Steps = EvenSteps | Sequence[Sequence[Tensor]]


class Task(ABC):
    """A model's training, in periods such as epochs. Each ends with an evaluation and a review."""

    label: str
    seed: int
    precision: str
    max_periods: int
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: Any = None
    # Whatever `review` must remember, in tensors and plain values. It goes into the checkpoints.
    memory: Record
    max_gradient_norm: float | None = None

    @abstractmethod
    def steps(self, period: int, generator: torch.Generator) -> Steps:
        """Returns a period's steps, drawn from `generator` alone so that a resumed run agrees."""

    @abstractmethod
    def measure(self, model: torch.nn.Module, examples: Tensor) -> dict[str, Tensor]:
        """Sums over the examples: "loss", and any others. `model` may be a wrapped `self.model`."""

    def prepare_update(self, examples: int) -> None:
        """Runs between a step's backward pass and its update."""
        if self.max_gradient_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_gradient_norm)

    def anneal(self, first_rate: float, examples: int, total: int) -> None:
        """Sets the rate for a step's `examples`, on a half cosine that ends after `total`."""
        done = self.memory.get("examples", 0)
        rate = first_rate * (1 + math.cos(math.pi * (done / total))) / 2
        self.optimizer.param_groups[0]["lr"] = rate
        self.memory["examples"] = done + examples

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """The figures on held-out data that the review needs."""

    @abstractmethod
    def review(self, row: Record) -> str | None:
        """Takes a period's figures. Returns the reason to stop, if there is one."""

    @abstractmethod
    def outcome(self, running: dict[str, float]) -> Record:
        """The run's figures. `running` has the training figures of a period that was cut short."""


class BestEpochTask(Task):
    """Keeps the model of the best epoch, and stops after `patience` epochs without a better."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.memory = {"best": None, "best_model": None}

    @abstractmethod
    def is_better(self, row: Record, best: Record) -> bool: ...

    def review(self, row: Record) -> str | None:
        best = self.memory["best"]
        if best is None or self.is_better(row, best):
            weights = {key: value.clone() for key, value in self.model.state_dict().items()}
            self.memory |= {"best": row, "best_model": weights}
            return None
        return "no gain" if row["period"] - best["period"] >= self.patience else None

    def restore_best(self) -> Record | None:
        """Returns the best epoch's row, if an epoch has ended."""
        if self.memory["best"] is not None:
            self.model.load_state_dict(self.memory["best_model"])
        return self.memory["best"]
