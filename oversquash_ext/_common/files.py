"""Reading and writing whose failures name the file."""

import hashlib
import io
import json
import os
import re
import stat
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from oversquash_ext._common.errors import UserError

LEDGER = ".oversquash-files.json"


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
    with explained("write", path):
        write_through(path.with_name(f".{path.name}.partial"), path, content)


def write_through(partial: Path, path: Path, content: bytes) -> None:
    """Writes `partial` and renames it, so that `path` is never cut short."""
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def packed_tensors(record: dict[str, Any]) -> bytes:
    """What `torch.save` writes, with the checksums that a program may have turned off."""
    has_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(record, content := io.BytesIO())
    finally:
        torch.serialization.set_crc32_options(has_checksums)
    return content.getvalue()


def write_tensors(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, packed_tensors(record))


def read_tensors(path: Path, mmap: bool = False) -> Any:
    size = file_size(path)
    with explained("read", path), path.open("rb") as file:
        try:
            check_archive(zipfile.ZipFile(file), size)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except Exception as error:  # These two raise a dozen types on a damaged file.
            raise UserError(
                f"{path} is damaged, or holds more than tensors and plain values"
            ) from error


def check_archive(archive: zipfile.ZipFile, size: int) -> None:
    """Checks the sizes, checksums and flags of the parts, all of which torch.load trusts."""
    parts = archive.infolist()
    is_plain = sum(part.file_size for part in parts) <= size
    if not is_plain or any(part.external_attr for part in parts) or archive.testzip():
        raise zipfile.BadZipFile


def check_writable(folder: Path, names: Iterable[str], identity: object) -> None:
    """Raises what `write_files` would for these names. Call it before long work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"--out: cannot write to {folder}: {error.strerror}") from error
    ledger = _read_ledger(folder)
    for name in names:
        if not os.path.lexists(path := folder / name):
            continue
        if name not in ledger:
            cause = "is not known to be ours"
        elif _content_digest(path) not in ledger[name]["sha256"]:
            cause = "was changed after we wrote it"
        elif ledger[name]["input"] != _identity_digest(identity):
            cause = "is the result for another input"
        else:
            continue
        raise UserError(f"{path} {cause}. Move it away, or choose another folder with --out.")


def write_files(folder: Path, files: dict[str, bytes], identity: object) -> list[str]:
    """Writes the results for one input, removes its earlier ones, and returns the paths.

    `identity` stands for the input: plain values, whose `repr` is the same in every process.
    A ledger in the folder lists what we wrote, and no other file is replaced or removed.
    """
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    found = {name: _content_digest(folder / name) for name in files}
    changed = [name for name in files if found[name] != digests[name]]
    check_writable(folder, changed, identity)
    ledger, own = _read_ledger(folder), _identity_digest(identity)
    for name in [name for name in ledger if ledger[name]["input"] == own and name not in files]:
        if _content_digest(folder / name) in ledger.pop(name)["sha256"]:
            with explained("remove", folder / name):
                (folder / name).unlink()
    for name in files:
        if name in changed or name not in ledger:
            # The content that it replaces stays ours too, in case we are killed in between.
            ledger[name] = {"input": own, "sha256": [digests[name], found[name] or digests[name]]}
    write_atomically(folder / LEDGER, json.dumps(ledger, indent=1).encode())
    for name in changed:
        write_atomically(folder / name, files[name])
    return [str(folder / name) for name in files]


def _identity_digest(identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


def _content_digest(path: Path) -> str | None:
    with explained("read", path):
        if path.is_symlink() or not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _read_ledger(folder: Path) -> dict[str, Any]:
    if not os.path.lexists(path := folder / LEDGER):
        return {}
    check_size(path, file_size(path), 2**24)
    try:
        with explained("read", path):
            entries = json.loads(path.read_bytes()).items()
        return {
            name: {"input": entry["input"], "sha256": [*map(str, entry["sha256"])]}
            for name, entry in entries
            if name == Path(name).name
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged. Delete it, or choose another folder with --out."
        ) from error


def safe_name(name: str) -> str:
    """A data set's name, fit to be part of a folder's."""
    return re.sub(r"[^\w-]", "_", name)[:100]
