"""Versioned files that appear whole or not at all."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oversquash_ext._common import Record, files
from oversquash_ext._common.errors import UserError, brief
from oversquash_ext.training._shapes import AMOUNT, Shape, check_shape

# A change to a format raises its version, and `_opened` then migrates the older ones.
VERSIONS = {"run": 1, "metrics": 1, "checkpoint": 1, "result": 1}
MAX_JSON_BYTES = 2**26
_SHAPES: dict[str, Shape] = {
    "run": {"experiment": str, "config": dict},
    "result": {"stopped": str, "seconds": AMOUNT},
}


def write_json(path: Path, kind: str, record: Record) -> None:
    text = json.dumps(_header(kind) | record, indent=1, allow_nan=False)
    files.write_atomically(path, f"{text}\n".encode())


def read_json(path: Path, kind: str) -> Record:
    files.check_size(path, files.file_size(path), MAX_JSON_BYTES)
    try:
        with files.explained("read", path):
            record = json.loads(path.read_bytes())
        json.dumps(record, allow_nan=False)  # The parser takes NaN, and 1e999 as infinity.
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    return _opened(record, kind, path)


def write_metrics(path: Path, rows: Sequence[Record]) -> None:
    lines = (json.dumps(row, allow_nan=False) + "\n" for row in (_header("metrics"), *rows))
    files.write_atomically(path, "".join(lines).encode())


def write_checkpoint(path: Path, record: Record) -> None:
    files.write_tensors(path, _header("checkpoint") | record)


def read_checkpoint(path: Path) -> Record:
    return _opened(files.read_tensors(path), "checkpoint", path)


def _header(kind: str) -> Record:
    return {"format": f"oversquash-{kind}", "version": VERSIONS[kind]}


def _opened(record: Any, kind: str, path: Path) -> Record:
    if not isinstance(record, dict) or record.get("format") != f"oversquash-{kind}":
        raise UserError(f"{path} is not an oversquash {kind} file")
    if record.get("version") != VERSIONS[kind]:
        raise UserError(
            f"{path} has format version {brief(record.get('version'))}, and this release reads "
            f"version {VERSIONS[kind]}. Upgrade oversquash-ext."
        )
    check_shape(path, record, _SHAPES.get(kind, {}))
    return {key: value for key, value in record.items() if key not in ("format", "version")}
