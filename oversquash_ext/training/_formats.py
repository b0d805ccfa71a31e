"""Versioned files that appear whole or not at all."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from oversquash_ext.training._errors import UserError

Record = dict[str, Any]

# A change to a format raises its version, and `_opened` then migrates the older ones.
VERSIONS = {"run": 1, "metrics": 1, "checkpoint": 1, "result": 1}
_FIELDS = {"run": {"experiment", "config"}, "result": {"stopped", "seconds"}}


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def write_json(path: Path, kind: str, record: Record) -> None:
    text = json.dumps(_header(kind) | record, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_json(path: Path, kind: str) -> Record:
    with _reading(path):
        record = json.loads(path.read_bytes())
    return _opened(record, kind, path)


def write_metrics(path: Path, rows: Sequence[Record]) -> None:
    lines = (json.dumps(row, allow_nan=False) + "\n" for row in (_header("metrics"), *rows))
    write_atomically(path, "".join(lines).encode())


def read_metrics(path: Path) -> list[Record]:
    with _reading(path):
        header, *rows = (json.loads(line) for line in path.read_bytes().splitlines() if line)
    _opened(header, "metrics", path)
    return rows


def write_checkpoint(path: Path, record: Record) -> None:
    content = io.BytesIO()
    torch.save(_header("checkpoint") | record, content)
    write_atomically(path, content.getvalue())


def read_checkpoint(path: Path) -> Record:
    with _reading(path):
        record = torch.load(path, map_location="cpu", weights_only=True)
    return _opened(record, "checkpoint", path)


def _header(kind: str) -> Record:
    return {"format": f"oversquash-{kind}", "version": VERSIONS[kind]}


def _opened(record: Any, kind: str, path: Path) -> Record:
    if not isinstance(record, dict) or record.get("format") != f"oversquash-{kind}":
        raise UserError(f"{path} is not an oversquash {kind} file")
    if record.get("version") != VERSIONS[kind]:
        raise UserError(
            f"{path} has format version {record.get('version')}, and this release reads version "
            f"{VERSIONS[kind]}. Upgrade oversquash-ext."
        )
    if missing := _FIELDS.get(kind, set()) - record.keys():
        raise UserError(f"{path} lacks {', '.join(sorted(missing))}")
    return {key: value for key, value in record.items() if key not in ("format", "version")}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is damaged: {error}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # torch.load raises half a dozen types on a damaged file.
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values"
        ) from error
