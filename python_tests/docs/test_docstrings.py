"""Every public callable has its arguments, its result and an example, and is on the API page."""

import doctest
import inspect
import re
import subprocess
import sys

import griffe
import pytest
import torch

import oversquash_ext as ox

from support import ROOT

CALLS = {"forward", "__call__"}  # Their class's example shows them.
OF_TORCH = {*dir(torch.nn.Module), "reset_parameters"} - CALLS  # They mean what torch says.


def exported(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from exported(member)
        elif callable(member):
            yield f"{module.__name__}.{name}", member


def methods(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith(ox.__name__)]
    names = {name for base in ours for name in vars(base)}
    for name in sorted(names - OF_TORCH if issubclass(kind, torch.nn.Module) else names):
        member = getattr(kind, name)
        is_public = name in CALLS or not name.startswith("_")
        if is_public and (inspect.isfunction(member) or inspect.ismethod(member)):
            yield name, member


PUBLIC = dict(exported(ox))
PUBLIC |= {
    f"{path}.{name}": method
    for path, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name, method in methods(kind)
}


def docstring(target):
    return inspect.cleandoc(target.__doc__ or "")  # `inspect.getdoc` could give torch's.


def gaps(target):
    """What the docstring lacks, or has too much of, as griffe reads it for the API page."""
    parsed = griffe.Docstring(docstring(target)).parse(
        "google", warnings=False, returns_multiple_items=False
    )
    sections = {section.kind.value: section.value for section in parsed}
    signature = inspect.signature(target)
    taken = {name for name in signature.parameters if name != "self" and name[0] != "_"}
    arguments, attributes = (
        {one.name.lstrip("*") for one in sections.get(kind, []) if one.description}
        for kind in ("parameters", "attributes")
    )
    if not (parsed and parsed[0].kind.value == "text" and parsed[0].value):
        yield "no summary"
    yield from (f"no {name}" for name in sorted(taken - arguments - attributes))
    yield from (f"unknown {name}" for name in sorted(arguments - taken))
    result = inspect.formatannotation(signature.return_annotation)
    has_result = not (inspect.isclass(target) or re.fullmatch(r"None|.*Iterator\[None\]", result))
    if has_result and not sections.keys() & {"returns", "yields"}:
        yield "no result"
    blocks = [kind.value for kind, _ in sections.get("examples", [])]
    if "examples" not in blocks and target.__name__ not in CALLS:
        yield "no example"


def failures(target):
    """Runs the examples, and returns doctest's report of those that fail."""
    names, report = {"torch": torch, "ox": ox, "__name__": __name__}, []
    test = doctest.DocTestParser().get_doctest(docstring(target), names, target.__name__, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not any(example.options.get(doctest.SKIP) for example in test.examples)
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_is_complete_and_its_example_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not (found := ", ".join(gaps(PUBLIC[name]))), found
    assert not (report := failures(PUBLIC[name])), report


def test_gaps_and_wrong_examples_are_found():
    def bare(x) -> int: ...

    def stale(x) -> None:
        """Adds.

        Args:
            y: renamed since.

        Examples:
            >>> 1 + 1
            3
        """

    assert list(gaps(bare)) == ["no summary", "no x", "no result", "no example"]
    assert list(gaps(stale)) == ["no x", "unknown y"]
    assert "Expected:\n    3" in failures(stale)


def test_the_api_page_shows_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    (page,) = [*tmp_path.rglob("api/index.html"), *tmp_path.rglob("api.html")]
    headings = re.findall(r'<h\d id="([\w.]+)"', page.read_text(encoding="utf-8"))
    # A function that is named as its module, such as torch_scatter's `scatter`, shows both.
    shown = {re.sub(r"(\.\w+)\1$", r"\1", heading) for heading in headings}
    assert sorted(PUBLIC.keys() - shown) == []
