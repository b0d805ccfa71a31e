"""Progress on standard error, and TensorBoard logs."""

import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from oversquash_ext._common import Record
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training._task import Settings
from oversquash_ext.training._tensorboard import EventLog


def say(message: str, settings: Settings) -> None:
    if ranks.is_first() and not settings.quiet:
        tqdm.write(message, file=sys.stderr)


class Display:
    def __init__(self, label: str, folder: Path, history: list[Record], settings: Settings) -> None:
        self._label, self._is_logged = label, settings.tensorboard
        self._bar: Any = None
        self._is_quiet = settings.quiet or not ranks.is_first()
        if self._is_logged:
            ranks.from_first(lambda: self._start_log(folder))
        for row in history:
            self.period_ended(row)

    def step_ended(self, done: int, total: int) -> None:
        if self._bar is None:
            options: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": 30, "delay": 5}
            self._bar = tqdm(
                desc=self._label,
                initial=done - 1,
                total=total,
                unit="step",
                leave=False,
                disable=self._is_quiet,
                **options,
            )
        self._bar.update()

    def period_ended(self, row: Record) -> None:
        if self._bar is not None:
            shown = {key: f"{row[key]:.3f}" for key in row if key.endswith(("accuracy", "error"))}
            self._bar.set_postfix(shown, refresh=False)
        if self._is_logged:
            ranks.from_first(lambda: self._log.add(row))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _start_log(self, folder: Path) -> None:
        self._log = EventLog(folder / "tensorboard")
