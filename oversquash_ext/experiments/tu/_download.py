"""Turns `--data` into a path, fetching a named set into the cache if need be."""

import http.client
import io
import os
import re
import urllib.request
import zipfile
from pathlib import Path

import filelock

from oversquash_ext.experiments.tu._files import MAX_FILE_BYTES
from oversquash_ext.training._errors import UserError
from oversquash_ext.training._formats import write_atomically

COLLECTION = "https://www.chrsmrrs.com/graphkerneldatasets"


def locate(data: str) -> Path:
    path = Path(os.path.expanduser(data))
    if data and os.path.exists(path):
        return path.resolve()
    if not re.fullmatch(r"\w[\w-]{0,99}", data, re.ASCII):
        raise UserError(f"there is no folder {data!r}")
    cache = Path(os.environ.get("OVERSQUASH_CACHE") or "~/.cache/oversquash").expanduser()
    archive = cache.resolve() / "tu" / f"{data}.zip"
    if archive.exists():
        return archive
    url = f"{(os.environ.get('OVERSQUASH_TU_URL') or COLLECTION).rstrip('/')}/{data}.zip"
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(archive.with_suffix(".lock")):  # Ranks start at the same time.
            if not archive.exists():
                write_atomically(archive, _fetch(url))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"there is no folder {data!r}, and the set of that name could not be downloaded "
            f"({error}). Names are case-sensitive. To work offline, fetch {url} and save it as "
            f"{archive}"
        ) from error
    return archive


def _fetch(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=30) as response:
        stated = int(response.headers.get("Content-Length", 0))
        content = b"" if stated > MAX_FILE_BYTES else response.read(MAX_FILE_BYTES + 1)
    if max(stated, len(content)) > MAX_FILE_BYTES:
        raise ValueError(f"it has more than {MAX_FILE_BYTES:,} bytes")
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise ValueError("what came is not a whole zip archive")
    return content
