"""Finds and opens the files of a TU data set, in a folder or a zip archive."""

import io
import lzma
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import check_size, explained, file_size
from oversquash_ext._data.text import check_unpacked, opened_text

MAX_FILE_BYTES = 2**30
_PARTS = ("a.txt", "graph_indicator.txt", "graph_labels.txt")
# A RuntimeError stands for an encrypted member, or an unknown compression.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


@dataclass(frozen=True)
class File:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    def size(self) -> int:
        return file_size(self.path)

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        with opened_text(self.path) as text:
            yield text


@dataclass(frozen=True)
class _Member(File):
    """A file in an archive. Its path continues that of the archive."""

    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    def size(self) -> int:
        return self.info.file_size

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        check_unpacked(self.path, self.info.compress_size, self.info.file_size)
        try:
            with io.TextIOWrapper(self.archive.open(self.info), "utf-8-sig") as text:
                yield text
        except UnicodeDecodeError as error:
            raise UserError(f"{self} is not UTF-8 text; save it as UTF-8") from error
        except (*_ZIP_ERRORS, OSError) as error:
            raise UserError(f"cannot unpack {self}: {error}") from error


@dataclass(frozen=True)
class Files:
    name: str
    place: Path
    by_lower_name: dict[str, File]

    def optional(self, part: str) -> File | None:
        file = self.by_lower_name.get(f"{self.name}_{part}".lower())
        if file is not None:
            check_size(file.path, file.size(), MAX_FILE_BYTES)
        return file

    def required(self, part: str) -> File:
        file = self.optional(part)
        if file is None:
            raise UserError(f"{self.place} has no {self.name}_{part}")
        return file


@contextmanager
def opened(source: Path) -> Iterator[Files]:
    with explained("read", source):
        if source.is_dir():
            yield _find(source, _in_folder(source), [])
            return
        file_size(source)  # Refuses a pipe.
        with source.open("rb") as packed:
            beside = source.parent.glob("*.json")  # Archives come without fold files.
            yield _find(source, _in_archive(source, packed), list(map(File, beside)))


def _in_folder(folder: Path) -> list[File]:
    # Archives unpack to a folder of their own name, and PyG keeps its copies in raw/.
    entries, names = sorted(folder.iterdir()), ("raw", folder.resolve().name.lower())
    inner = [entry for entry in entries if entry.name.lower() in names and entry.is_dir()]
    return list(map(File, [*entries, *(path for own in inner for path in own.iterdir())]))


def _in_archive(source: Path, packed: io.BufferedReader) -> list[File]:
    try:
        archive = zipfile.ZipFile(packed)
        for info in archive.infolist():
            # Damage to the directory would rename an optional file, or turn it into a comment.
            archive.open(info).close()
            if b"PK\1\2" in info.comment:
                raise zipfile.BadZipFile("its directory is damaged")
    except (*_ZIP_ERRORS, ValueError) as error:
        raise UserError(
            f"{source} is neither a folder nor a sound zip archive: {error!s:.100}"
        ) from error
    members = archive.infolist()
    return [_Member(source / info.filename.lstrip("/"), archive, info) for info in members]


def _find(root: Path, files: list[File], beside: list[File]) -> Files:
    by_folder: dict[Path, list[File]] = defaultdict(list, {root: []})
    for file in files:
        if not file.name.startswith("."):
            by_folder[file.path.parent].append(file)
    sets = {
        (place, file.name.lower()[: -len(part) - 1]): file.name[: -len(part) - 1]
        for place, own in by_folder.items()
        for part in reversed(_PARTS)
        for file in own
        if file.name.lower().endswith(f"_{part}")
    }
    # A set at the top stands for its copies further in.
    found = [
        (place, name)
        for (place, lower), name in sets.items()
        if place == root or (root, lower) not in sets
    ]
    if not found:
        raise UserError(f"{root} holds no TU data set: no file there is called NAME_A.txt")
    if len(found) > 1:
        names = sorted(str(place.relative_to(root) / name) for place, name in found)
        raise UserError(
            f"{root} holds several data sets: {', '.join(names[:10])}{', ...' * (len(names) > 10)}."
            " Give a folder that holds only one of them."
        )
    place, name = found[0]
    every = [*beside, *by_folder[root], *by_folder[place]]
    return Files(name, place, {file.name.lower(): file for file in every})
