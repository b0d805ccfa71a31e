"""The folder for downloads and for prepared data. All of it can be made again."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import filelock

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import explained, file_size, write_atomically


def cache_folder(name: str) -> Path:
    root = Path(os.environ.get("OVERSQUASH_CACHE") or "~/.cache/oversquash")
    return root.expanduser().resolve() / name


@contextmanager
def sole_maker(path: Path) -> Iterator[None]:
    """Locks `path`, so that of the ranks or runs that start together, one does the work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        raise UserError(
            f"cannot write to {path.parent}: {error.strerror}. Set OVERSQUASH_CACHE to another "
            "folder."
        ) from error
    with held:
        yield


def make_once(path: Path, make: Callable[[], object]) -> Path:
    """Calls `make` unless `path` exists, or another process makes it meanwhile."""
    if not path.exists():
        with sole_maker(path):
            if not path.exists():
                make()
    return path


def download(
    site: str, path: Path, max_bytes: int, check: Callable[[bytes], None], why: str
) -> Path:
    """Fetches the file of that name, unless `path` exists. `why` starts the error's message.

    `check` raises a ValueError for content that must not be kept.
    """
    url = f"{site.rstrip('/')}/{path.name}"

    def fetch() -> None:
        with urllib.request.urlopen(url, timeout=30) as response:
            stated = int(response.headers.get("Content-Length", 0))
            content = b"" if stated > max_bytes else response.read(max_bytes + 1)
        if max(stated, len(content)) > max_bytes:
            raise ValueError(f"it has more than {max_bytes:,} bytes")
        check(content)
        write_atomically(path, content)

    try:
        return make_once(path, fetch)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"{why}, and {path.name} could not be downloaded ({error}). To work offline, fetch "
            f"{url} and save it as {path}"
        ) from error


def file_digest(path: Path) -> str:
    with explained("read", path):
        status = path.stat()
        return _digest(path.resolve(), file_size(path), status.st_mtime_ns, status.st_ctime_ns)


@cache
def _digest(path: Path, *status: int) -> str:
    """Hashes a file once for each state of it. A sweep asks for each of its runs."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joint_digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
