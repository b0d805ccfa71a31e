import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import check_size, explained, file_size

# Real data shrinks about tenfold, and a run of one character a thousandfold.
MAX_RATIO, ANY_RATIO_UP_TO = 400, 2**26
MAX_CHARACTERS = 2**31  # Of a file that is read whole.
_BLOCK = 2**18


def unpacked_limit(packed: int) -> int:
    return max(MAX_RATIO * packed, ANY_RATIO_UP_TO)


def check_unpacked(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > unpacked_limit(packed):
        raise UserError(
            f"{path} unpacks to more than {MAX_RATIO} times its {packed:,} bytes. If that is "
            "right, unpack it first."
        )


@contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    """Opens a UTF-8 file that may be gzipped. A failure to read it becomes a `UserError`."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with explained("read", path):
        try:
            if opener is gzip.open:
                _check_gzip(path)
            with opener(path, "rt", encoding="utf-8-sig") as file:
                yield file
        except UnicodeDecodeError as error:
            advice = "name it .gz" if error.object.startswith(b"\x1f\x8b") else "save it as UTF-8"
            raise UserError(f"{path} is not UTF-8 text; {advice}") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is not a whole gzip file: {error}") from error


def _check_gzip(path: Path) -> None:
    """Refuses a bomb or a cut file up front, since unpacking is far faster than parsing."""
    packed = file_size(path)
    with gzip.open(path) as file:
        check_unpacked(path, packed, file.seek(unpacked_limit(packed) + 1))


def read_blocks(path: Path) -> list[str]:
    """The text of a file or a pipe, in blocks that each end with a line."""
    if os.path.isfile(path):
        check_size(path, file_size(path), MAX_CHARACTERS)
    blocks, left = [], MAX_CHARACTERS
    with opened_text(path) as file:
        while block := file.read(_BLOCK):
            if "\0" in block:
                raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
            blocks.append(block + file.readline(left))
            if (left := left - len(blocks[-1])) < 0:
                raise UserError(f"{path} is past the limit of {MAX_CHARACTERS:,} characters")
    return blocks
