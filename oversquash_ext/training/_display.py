"""Progress on standard error, and TensorBoard logs."""

import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from oversquash_ext._common import Record
from oversquash_ext._common.output import printable
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training._task import Settings
from oversquash_ext.training._tensorboard import EventLog


def say(message: str, settings: Settings) -> None:
    if ranks.is_first() and not settings.quiet:
        tqdm.write(printable(message), file=sys.stderr)


def bar_options(settings: Settings, unit: str) -> dict[str, Any]:
    """For a tqdm bar. Where it cannot be redrawn, as in a log or a notebook, it shows seldom."""
    seldom = {} if sys.stderr.isatty() else {"mininterval": 30, "delay": 5}
    is_quiet = settings.quiet or not ranks.is_first()
    return {"unit": unit, "leave": False, "disable": is_quiet} | seldom


class Display:
    def __init__(self, label: str, folder: Path, history: list[Record], settings: Settings) -> None:
        self._label, self._is_logged = label, settings.tensorboard
        self._bar: Any = None
        self._options = bar_options(settings, "step")
        if self._is_logged:
            ranks.from_first(lambda: self._start_log(folder))
        for row in history:
            self.period_ended(row)

    def step_ended(self, done: int, total: int) -> None:
        if self._bar is None:
            self._bar = tqdm(desc=self._label, initial=done - 1, total=total, **self._options)
        self._bar.update()

    def period_ended(self, row: Record) -> None:
        if self._bar is not None:
            keys = (key for key in row if key.endswith(("accuracy", "error")) or "valid" in key)
            shown = {key: f"{row[key]:.3f}" for key in keys}
            self._bar.set_postfix(shown, refresh=False)
        if self._is_logged:
            ranks.from_first(lambda: self._log.add(row))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _start_log(self, folder: Path) -> None:
        self._log = EventLog(folder / "tensorboard")
