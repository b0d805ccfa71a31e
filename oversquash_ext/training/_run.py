"""A configured run, as a command or a sweep starts it."""

import hashlib
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from oversquash_ext._common import Record
from oversquash_ext._common.devices import parse_device
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training import _tensorboard as tensorboard
from oversquash_ext.training._display import say
from oversquash_ext.training._folder import RESULT
from oversquash_ext.training._shapes import Shape, check_shape
from oversquash_ext.training._task import DIVERGED, Settings


class Run(Protocol):
    """A fully configured run. It is small and picklable, so that a sweep can send it anywhere."""

    figures: ClassVar[Shape]  # What its readers need of its result, which may come from a file.

    @property
    def experiment(self) -> str: ...

    @property
    def name(self) -> str:
        """The default name of its folder."""

    @property
    def record(self) -> Record:
        """Its full configuration."""

    def execute(self, folder: Path, settings: Settings) -> Record:
        """Starts or resumes it, and returns its result."""


def without_defaults(config: Any) -> Record:
    """A dataclass as a run stores it. So a new field with a default leaves stored runs valid."""
    defaults = {field.name: field.default for field in fields(config)}
    return {name: value for name, value in asdict(config).items() if value != defaults[name]}


def departures(ours: Record, paper: Record, *, free: Collection[str] = ()) -> list[str]:
    """Where a configuration leaves the paper's protocol."""
    return [
        f"{key} {value} (paper: {paper[key]})"
        for key, value in ours.items()
        if key not in free and value != paper[key]
    ]


def name_with_digest(stem: str, distinctions: list[str]) -> str:
    """Names a folder. A digest of the departures alone stays the same when options are added."""
    if not distinctions:
        return stem
    return f"{stem}-{hashlib.sha256(repr(distinctions).encode()).hexdigest()[:8]}"


def execute(run: Run, folder: Path, settings: Settings) -> Record:
    """Carries out the run on all ranks, and returns its checked result and its identity."""
    if settings.tensorboard:
        tensorboard.check_installed()
    with ranks.joined(parse_device(settings.device)) as device:
        settings = replace(settings, device=str(device))
        say(f"training in {folder}", settings)
        result = run.execute(folder, settings)
    check_shape(folder / RESULT, result, run.figures)
    identity = {"experiment": run.experiment, "folder": str(folder), "config": run.record}
    return {"ok": result["stopped"] != DIVERGED} | identity | result
