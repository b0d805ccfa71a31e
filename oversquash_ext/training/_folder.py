"""A run's folder: whose it is, and the files in it."""

import hashlib
import json
import operator
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice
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
_STAMP = "config_sha256"
_WAY_OUT = "Move it away, or choose another --out."


class RunFolder:
    """Reads and writes a run's files. The first rank does it, and tells the others how it went."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def result(self) -> Record | None:
        path = self.path / RESULT
        return ranks.from_first(lambda: read_result(self.path) if path.exists() else None)

    def checkpoint(self) -> Record | None:
        path = self.path / CHECKPOINT
        return ranks.from_first(lambda: _read_checkpoint(self.path) if path.exists() else None)

    def save_result(self, result: Record) -> None:
        path = self.path / RESULT
        ranks.from_first(lambda: formats.write_json(path, "result", result | self._stamp))

    def save_checkpoint(self, checkpoint: Record) -> None:
        path = self.path / CHECKPOINT
        ranks.from_first(lambda: formats.write_checkpoint(path, checkpoint | self._stamp))
        # The log is a copy of the checkpoint's rows, so a kill cannot double or lose a row.
        self.save_metrics(checkpoint["progress"]["history"])

    def save_metrics(self, rows: list[Record]) -> None:
        ranks.from_first(lambda: formats.write_metrics(self.path / METRICS, rows))

    @cached_property
    def _stamp(self) -> Record:
        return {_STAMP: _stamp_of(formats.read_json(self.path / RUN, "run"))}


def read_result(folder: Path) -> Record:
    result = formats.read_json(folder / RESULT, "result")
    _check_stamp(folder / RESULT, result.pop(_STAMP, None))
    return result


def _read_checkpoint(folder: Path) -> Record:
    checkpoint = formats.read_checkpoint(path := folder / CHECKPOINT)
    _check_stamp(path, stamp := checkpoint.pop(_STAMP, None))
    if stamp is None and not _agrees_with_log(checkpoint, folder / METRICS):
        raise UserError(f"{path} does not belong to this run: {METRICS} differs. {_WAY_OUT}")
    return checkpoint


def _stamp_of(run: Record) -> str:
    """Names a configuration. A run keeps the name that it was given first."""
    text = json.dumps([run["experiment"], run["config"]], sort_keys=True)
    return run.get(_STAMP) or hashlib.sha256(text.encode()).hexdigest()


def _check_stamp(path: Path, stamp: object) -> None:
    """Only the files of a run that an earlier release began may lack the stamp."""
    run = formats.read_json(path.with_name(RUN), "run")
    if stamp not in (_stamp_of(run), run.get(_STAMP)):
        raise UserError(
            f"{path} does not belong to this run: it is of another configuration. {_WAY_OUT}"
        )


def _agrees_with_log(checkpoint: Record, log: Path) -> bool:
    """Whether both tell the same history, as far as both go. A damaged log tells nothing."""
    try:
        with log.open("rb") as lines:
            rows = map(json.loads, islice(lines, 1, None))
            return all(map(operator.eq, rows, checkpoint["progress"]["history"]))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return True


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


def stored_config(path: Path | None) -> Record:
    """The configuration of the run in that folder. It is empty if there is none."""
    if path is None or not (path / RUN).is_file():
        return {}
    return formats.read_json(path / RUN, "run")["config"]


def stored_data_digest(path: Path | None) -> str | None:
    """Identifies the data of the run in that folder, if there is one."""
    data = stored_config(path).get("data")
    return data.get("sha256") if isinstance(data, dict) else None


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
        if (lock := path / ".lock").is_file() and lock.stat().st_size and not (path / RUN).exists():
            raise UserError(f"{lock} is not ours, and locking would empty it. {_WAY_OUT}")
        try:
            held.enter_context(filelock.FileLock(lock, timeout=1))
        except filelock.Timeout as error:
            raise UserError(f"another process is training in {path}") from error

    if (path / RUN).exists():
        _check_same(formats.read_json(path / RUN, "run"), wanted, path)
        return
    for name in (METRICS, CHECKPOINT, RESULT):
        if (path / name).exists():
            raise UserError(f"{path} holds a {name} but no {RUN}. Choose another --out.")
    formats.write_json(
        path / RUN, "run", wanted | {_STAMP: _stamp_of(wanted), "versions": versions()}
    )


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
