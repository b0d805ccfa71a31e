"""Finds the pages of the manual, and reads and writes their Markdown."""

import re
from typing import NamedTuple

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    line: int


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(*found.groups(), text.count("\n", 0, found.start(2)) + 1)
        for found in _FENCED.finditer(text)
    ]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(text, heading):
    return f"[{text}](#{anchor(heading)})"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in lines)


def each_page(language=None):
    """Runs a test for every page, or for those with a block in this language."""
    pages = [p for p in PAGES if language in (None, *(block.language for block in blocks(p)))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)
