"""Turns `--data` into a path, fetching a named set into the cache if need be."""

import difflib
import io
import os
import re
import zipfile
from pathlib import Path

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.cache import cache_folder, download
from oversquash_ext._data.tu.collection import PUBLIC_SETS
from oversquash_ext._data.tu.files import MAX_FILE_BYTES

COLLECTION = "https://www.chrsmrrs.com/graphkerneldatasets"


def locate(data: str, may_fetch_any: bool = False) -> Path:
    """Only a public set's name is sent anywhere: any other may be a private folder's, mistyped."""
    path = Path(os.path.expanduser(data))
    if data and os.path.exists(path):
        return path.resolve()
    if not re.fullmatch(r"\w[\w-]{0,99}", data, re.ASCII):
        raise UserError(f"there is no folder {data!r}")
    archive = cache_folder("tu") / f"{data}.zip"
    if not (data in PUBLIC_SETS or may_fetch_any or archive.exists()):
        by_lower = {name.lower(): name for name in sorted(PUBLIC_SETS)}
        near = difflib.get_close_matches(data.lower(), by_lower, 1, 0.75)
        guess = f" Did you mean {by_lower[near[0]]}?" if near else ""
        raise UserError(
            f"there is no folder {data!r}, and no public set is known by that name.{guess} To ask "
            "the download site for it anyway, pass --download."
        )
    site = os.environ.get("OVERSQUASH_TU_URL") or COLLECTION
    return download(site, archive, MAX_FILE_BYTES, _check_whole, f"there is no folder {data!r}")


def _check_whole(content: bytes) -> None:
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise ValueError("what came is not a whole zip archive")
