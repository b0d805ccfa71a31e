"""Chooses functions from a folder of packages, and writes the four splits."""

import ast
import gzip
import heapq
import json
import os
import random
import shutil
import sys
import sysconfig
import tempfile
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError, check_range
from oversquash_ext._common.files import check_size, file_size
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext._data.cache import cache_folder, joint_digest, make_once
from oversquash_ext._data.varmisuse.layout import FOLDERS, GENERATED
from oversquash_ext._data.varmisuse.python.graph import Function, outline, samples_of

DEFAULT_SAMPLES = 20_000
_SHARES = {"train": 0.6, "valid": 0.1, "seen": 0.15, "unseen": 0.15}
_TURNS = ("train", "seen", "valid", "train", "train")  # Of the files of a seen package.
_SLOTS_A_FUNCTION = 4
_MAX_LINES, _MAX_FILE_BYTES = 80, 2**22
_LEFT_OUT = ("site-packages", "test", "tests", "idle_test")
_UNPARSED = (SyntaxError, ValueError, RecursionError, MemoryError)
_CACHE_VERSION = 2


def standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def cached_samples(count: int) -> Path:
    """A folder of samples from the standard library."""
    folder = cache_folder("varmisuse") / f"{_stem(count)}{_CACHE_VERSION}"
    return make_once(folder, lambda: generate(standard_library(), folder, count))


def every_cached(count: int) -> list[Path]:
    """The folders that `cached_samples` has made in this release and in earlier ones."""
    return sorted(cache_folder("varmisuse").glob(f"{_stem(count)}?"), reverse=True)


def _stem(count: int) -> str:
    return f"python-{joint_digest([sys.version, count])[:16]}-v"


def generate(source: Path, out: Path, count: int) -> Record:
    """Writes up to `count` samples to `out`, which appears whole or not at all."""
    check_range("samples", count, 10, 10**6)
    try:
        if out.exists() and any(out.iterdir()):
            raise UserError(f"{out} is not empty; name a new folder")
        corpus = _Corpus(source)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
            made = Path(scratch, "samples")
            counts = {
                split: _write(made / FOLDERS[split], corpus.samples(split, round(count * share)))
                for split, share in _SHARES.items()
            }
            if empty := [split for split, written in counts.items() if not written]:
                raise UserError(
                    f"{source} has too little code for the {' and '.join(empty)} samples. It "
                    "needs two or more packages, with three or more files in most"
                )
            (made / GENERATED).write_text(
                "VarMisuse samples made from Python source by oversquash-ext. They are not the "
                "data of Allamanis et al. The source's licence applies to them.\n"
            )
            if out.exists():
                out.rmdir()
            shutil.move(made, out)
    except OSError as error:
        raise UserError(f"cannot use {error.filename or out}: {error.strerror}") from error
    return {"samples": counts, "unseen_packages": corpus.unseen, "unread": corpus.unread}


def _write(folder: Path, samples: Iterator[dict[str, Any]]) -> int:
    folder.mkdir(parents=True)
    written = 0
    # Without a time in the file, the same samples have the same digest.
    with gzip.GzipFile(folder / "python.jsonl.gz", "wb", compresslevel=3, mtime=0) as file:
        for sample in samples:
            file.write(f"{json.dumps(sample, separators=(',', ':'))}\n".encode())
            written += 1
    return written


class _Corpus:
    """Deals source files to the splits: every fifth package is unseen, the rest is shared."""

    def __init__(self, source: Path) -> None:
        self.source, self.unread = source, dict[str, str]()
        self._met: set[int] = set()
        self._used: set[int] = set()
        packages = defaultdict(list)
        for name in sorted(_python_files(source), key=derive_seed):
            packages[name.partition("/")[0]].append(name)
        self.unseen = sorted(sorted(packages, key=derive_seed)[1::5])
        self._files = defaultdict(list)
        for package, names in packages.items():
            for turn, name in enumerate(names):
                split = "unseen" if package in self.unseen else _TURNS[turn % len(_TURNS)]
                self._files[split].append(name)

    def samples(self, split: str, count: int) -> Iterator[dict[str, Any]]:
        # Many functions have no use with a rival. Text takes far less memory than trees.
        chosen = heapq.nsmallest(4 * count + 20, self._functions(split))
        return islice((sample for one in chosen for sample in self._samples(*one)), count)

    def _samples(self, key: int, name: str, text: str) -> list[dict[str, Any]]:
        """There are none if the function differs from a used one only in what they leave out."""
        try:
            made = list(islice(samples_of(_function(text), random.Random(key)), _SLOTS_A_FUNCTION))
            if not made or (shown := derive_seed(outline(_function(text)))) in self._used:
                return []
        except _UNPARSED:  # It does not stand alone, or is nested too deeply.
            return []
        self._used.add(shown)
        return [{"filename": name} | sample for sample in made]

    def _functions(self, split: str) -> Iterator[tuple[int, str, str]]:
        """Yields each function's key, file and text, but for repeats of an earlier one."""
        for name in self._files[split]:
            for text in self._read(name):
                if (key := derive_seed(text.split())) not in self._met:
                    self._met.add(key)
                    yield key, name, text

    def _read(self, name: str) -> list[str]:
        try:
            check_size(path := self.source / name, file_size(path), _MAX_FILE_BYTES)
            with tokenize.open(path) as file:
                lines = file.readlines()
            body = _parse("".join(lines)).body
        except (UserError, OSError, LookupError, *_UNPARSED) as error:
            self.unread[name] = str(error)
            return []
        body += [inner for node in body if isinstance(node, ast.ClassDef) for inner in node.body]
        spans = (lines[f.lineno - 1 : f.end_lineno] for f in body if isinstance(f, Function))
        return ["".join(span) for span in spans if len(span) <= _MAX_LINES]


def _python_files(source: Path) -> Iterator[str]:
    os.listdir(source)
    for folder, inner, names in os.walk(source):
        inner[:] = [name for name in inner if name not in _LEFT_OUT and name[0] != "."]
        inside = Path(folder).relative_to(source)
        yield from ((inside / name).as_posix() for name in names if name.lower().endswith(".py"))


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Such as of old escapes in strings.
        return ast.parse(text)


def _function(text: str) -> Function:
    is_method = text.lstrip("\f")[0] in " \t"
    module: Any = _parse(f"if 1:\n{text}").body[0] if is_method else _parse(text)
    return module.body[0]
