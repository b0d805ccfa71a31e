"""A run's folder: whose it is, and the files in it."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
import torch

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import explained
from oversquash_ext._native import __version__
from oversquash_ext.training import _formats as formats
from oversquash_ext.training import _ranks as ranks

RUN, METRICS, CHECKPOINT, RESULT = "run.json", "metrics.jsonl", "checkpoint.pt", "result.json"


class RunFolder:
    """Reads and writes a run's files. The first rank does it, and tells the others how it went."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def result(self) -> Record | None:
        path = self.path / RESULT
        return ranks.from_first(
            lambda: formats.read_json(path, "result") if path.exists() else None
        )

    def checkpoint(self) -> Record | None:
        path = self.path / CHECKPOINT
        return ranks.from_first(lambda: formats.read_checkpoint(path) if path.exists() else None)

    def save_result(self, result: Record) -> None:
        ranks.from_first(lambda: formats.write_json(self.path / RESULT, "result", result))

    def save_checkpoint(self, checkpoint: Record) -> None:
        ranks.from_first(lambda: formats.write_checkpoint(self.path / CHECKPOINT, checkpoint))
        # The log is a copy of the checkpoint's rows, so a kill cannot double or lose a row.
        self.save_metrics(checkpoint["progress"]["history"])

    def save_metrics(self, rows: list[Record]) -> None:
        ranks.from_first(lambda: formats.write_metrics(self.path / METRICS, rows))


@contextmanager
def claim(path: Path, experiment: str, config: Record) -> Iterator[RunFolder]:
    """Starts or reopens the run with this configuration, and keeps other processes out."""
    wanted = {"experiment": experiment, "config": config}
    with ExitStack() as held:
        ranks.from_first(lambda: _take(path, wanted, held))
        yield RunFolder(path)


def stored_result(path: Path, experiment: str, config: Record) -> Record | None:
    """Returns the run's result, if it has one, without claiming the folder."""
    if not (path / RUN).exists():
        return None
    wanted = {"experiment": experiment, "config": config}
    _check_same(formats.read_json(path / RUN, "run"), wanted, path)
    return RunFolder(path).result()


def versions() -> Record:
    return {
        "oversquash_ext": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }


def _take(path: Path, wanted: Record, held: ExitStack) -> None:
    with explained("write to", path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(path / ".lock", timeout=1))
        except filelock.Timeout as error:
            raise UserError(f"another process is training in {path}") from error

    if (path / RUN).exists():
        _check_same(formats.read_json(path / RUN, "run"), wanted, path)
        return
    for name in (METRICS, CHECKPOINT, RESULT):
        if (path / name).exists():
            raise UserError(f"{path} holds a {name} but no {RUN}. Choose another --out.")
    formats.write_json(path / RUN, "run", wanted | {"versions": versions()})


def _check_same(stored: Record, wanted: Record, path: Path) -> None:
    there, here = ({"experiment": run["experiment"], **run["config"]} for run in (stored, wanted))
    changed = [key for key in here | there if there.get(key) != here.get(key)]
    if not changed:
        return
    changes = "; ".join(
        f"{key} differs"
        if len(f"{there.get(key)}{here.get(key)}") > 60
        else f"{key} is {there.get(key)} there and {here.get(key)} here"
        for key in (changed[:1] if "experiment" in changed else changed)
    )
    raise UserError(f"{path} holds a different run ({changes}). Choose another --out.")
