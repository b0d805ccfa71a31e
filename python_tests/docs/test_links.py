"""`make docs` checks the pages' links. These tests check where code and plain text name a page."""

import re

import pytest

from docs_support import PAGES, prose
from support import ROOT

FOLDERS = [".ci", ".github", "benchmarks", "csrc", "docs", "examples", "oversquash_ext"]
FOLDERS += ["python_tests", "scripts"]
TEXT = {
    "",
    ".cff",
    ".cpp",
    ".cu",
    ".cuh",
    ".h",
    ".md",
    ".py",
    ".pyi",
    ".sh",
    ".toml",
    ".txt",
    ".yml",
}
MENTION = re.compile(r"(?<![\w/])(?<!\]\()(docs/[\w-]+\.md|[A-Z]{5,}\.md)(?:#([\w-]+))?")


def anchors(page):
    """As GitHub makes them, and the site."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_mentions(text):
    return [
        found[0]
        for found in MENTION.finditer(text)
        if (page := ROOT / found[1]) not in PAGES or (found[2] and found[2] not in anchors(page))
    ]


def test_every_page_that_is_named_exists():
    files = [*ROOT.iterdir(), *(file for name in FOLDERS for file in (ROOT / name).rglob("*"))]
    broken = [
        f"{file.relative_to(ROOT)}: {mention}"
        for file in files
        if file.suffix in TEXT and file.is_file()
        for mention in broken_mentions(file.read_text(encoding="utf-8", errors="replace"))
    ]
    assert broken == []


@pytest.mark.parametrize("missing", ["gone.md", "install.md#gone"])
def test_a_missing_page_or_heading_is_noticed(missing):
    text = f"See docs/install.md#using-a-gpu, and docs/{missing}."
    assert broken_mentions(text) == [f"docs/{missing}"]


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+)", prose(readme))}
    assert {*PAGES} - linked == {readme}
