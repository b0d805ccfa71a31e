"""Turns `--data` into a path, fetching a named set into the cache if need be."""

import io
import os
import re
import zipfile
from pathlib import Path

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.cache import cache_folder, download
from oversquash_ext._data.tu.files import MAX_FILE_BYTES

COLLECTION = "https://www.chrsmrrs.com/graphkerneldatasets"


def locate(data: str) -> Path:
    path = Path(os.path.expanduser(data))
    if data and os.path.exists(path):
        return path.resolve()
    if not re.fullmatch(r"\w[\w-]{0,99}", data, re.ASCII):
        raise UserError(f"there is no folder {data!r}")
    site = os.environ.get("OVERSQUASH_TU_URL") or COLLECTION
    why = f"there is no folder {data!r} (the names of sets are case-sensitive)"
    return download(site, cache_folder("tu") / f"{data}.zip", MAX_FILE_BYTES, _check_whole, why)


def _check_whole(content: bytes) -> None:
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise ValueError("what came is not a whole zip archive")
