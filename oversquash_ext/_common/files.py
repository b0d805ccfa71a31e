"""Reading and writing whose failures name the file."""

import io
import os
import re
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from oversquash_ext._common.errors import UserError


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {action} {path}: {error.strerror or error}") from error


def file_size(path: Path) -> int:
    """Refuses a pipe or a device, which may never end."""
    with explained("read", path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is not an ordinary file")
    return status.st_size


def check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{path} has {size:,} bytes, and the limit is {limit:,}")


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with explained("write", path):
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    except UserError:
        with suppress(OSError):
            partial.unlink()
        raise


def write_tensors(path: Path, record: dict[str, Any]) -> None:
    torch.save(record, content := io.BytesIO())
    write_atomically(path, content.getvalue())


def read_tensors(path: Path, mmap: bool = False) -> Any:
    size = file_size(path)
    with explained("read", path), path.open("rb") as file:
        try:
            _check_archive(zipfile.ZipFile(file), size)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except Exception as error:  # These two raise a dozen types on a damaged file.
            raise UserError(
                f"{path} is damaged, or holds more than tensors and plain values"
            ) from error


def _check_archive(archive: zipfile.ZipFile, size: int) -> None:
    """Checks the sizes, checksums and flags of the parts, all of which torch.load trusts."""
    parts = archive.infolist()
    is_plain = sum(part.file_size for part in parts) <= size
    if not is_plain or any(part.external_attr for part in parts) or archive.testzip():
        raise zipfile.BadZipFile


def write_files(folder: Path, files: dict[str, bytes]) -> list[str]:
    """Writes the files, making the folder if need be, and returns their paths."""
    with explained("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return [str(folder / name) for name in files]


def safe_name(name: str) -> str:
    """A data set's name, fit to be part of a folder's."""
    return re.sub(r"[^\w-]", "_", name)[:100]
