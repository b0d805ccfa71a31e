"""What the command, the sweep and the report need from every experiment."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from oversquash_ext.training._formats import Record
from oversquash_ext.training._shapes import (
    Shape,
)
from oversquash_ext.training._task import Settings

PRESETS = ("paper", "quick", "smoke")


class Run(Protocol):
    """A fully configured run. It is small and picklable, so that a sweep can send it anywhere."""

    @property
    def experiment(self) -> str: ...

    @property
    def name(self) -> str:
        """The default name of its folder."""

    @property
    def record(self) -> Record:
        """Its full configuration."""

    @property
    def figures(self) -> Shape:
        """What the command and the report need of its result, which may come from a file."""

    def execute(self, folder: Path, settings: Settings) -> Record:
        """Starts or resumes it, and returns its result."""


def departures(ours: Record, paper: Record, *, free: Collection[str] = ()) -> list[str]:
    """Where a configuration leaves the paper's protocol."""
    return [
        f"{key} {value} (paper: {paper[key]})"
        for key, value in ours.items()
        if key not in free and value != paper[key]
    ]


def safe_name(name: str) -> str:
    """A data set's name, fit to be part of a folder's."""
    return re.sub(r"[^\w-]", "_", name)[:100]


def name_with_digest(stem: str, distinctions: list[str]) -> str:
    """A digest of the departures alone stays the same when a later release adds an option."""
    if not distinctions:
        return stem
    return f"{stem}-{hashlib.sha256(repr(distinctions).encode()).hexdigest()[:8]}"
