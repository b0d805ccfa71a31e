import re

from docs_support import PAGES, anchor, each_page, prose


def links(page):
    """Each relative link as it is written, its file, and its anchor."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        path, _, fragment = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, fragment


def anchors(page):
    return {anchor(heading) for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)}


@each_page()
def test_links_and_anchors_resolve(page):
    broken = [
        link
        for link, file, fragment in links(page)
        if not file.exists() or (fragment and fragment not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {*others} - {file for _, file, _ in links(readme)} == set()
