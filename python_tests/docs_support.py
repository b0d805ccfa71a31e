"""Finds the pages of the manual, and reads their Markdown."""

import re
from typing import NamedTuple

import pytest

from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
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


def each_page(language=None):
    """Runs a test for every page, or for those with a block in this language."""
    pages = [p for p in PAGES if language in (None, *(block.language for block in blocks(p)))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)
