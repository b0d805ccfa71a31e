"""Finds or downloads the three files."""

import gzip
import io
import os
import zlib
from pathlib import Path

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import explained
from oversquash_ext._data.cache import cache_folder, download
from oversquash_ext._data.text import unpacked_limit

SPLITS = ("train", "valid", "test")
SOURCE = (
    "https://raw.githubusercontent.com/microsoft/tf-gnn-samples/"
    "ff14b96ad97be3dc0c6829d2ad54a63e10779a94/data/qm9"
)
MAX_DOWNLOAD_BYTES = 2**28


def locate(data: Path | None) -> dict[str, Path]:
    """The file of each split. A folder is never completed by download, which could mix sets."""
    if data is None:
        return {split: _fetch(f"{split}.jsonl.gz") for split in SPLITS}
    folder = Path(os.path.expanduser(data))
    with explained("open the folder", folder):
        present = {path.name.lower(): path.absolute() for path in sorted(folder.iterdir())}
    files = {}
    for split in SPLITS:
        names = [name for name in (f"{split}.jsonl.gz", f"{split}.jsonl") if name in present]
        if not names:
            raise UserError(
                f"{folder} has no {split}.jsonl.gz. Leave out --data to download all three files."
            )
        if len(names) > 1:
            raise UserError(f"{folder} has both {' and '.join(names)}; keep one of them")
        files[split] = present[names[0]]
    return files


def _fetch(name: str) -> Path:
    site = os.environ.get("OVERSQUASH_QM9_URL") or SOURCE
    why = "--data names no folder of the three files"
    return download(site, cache_folder("qm9") / name, MAX_DOWNLOAD_BYTES, _check_whole, why)


def _check_whole(content: bytes) -> None:
    try:
        with gzip.open(io.BytesIO(content)) as file:
            if not file.seek(unpacked_limit(len(content))):
                raise ValueError("what came is empty")
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError("what came is not a whole gzip file") from error
