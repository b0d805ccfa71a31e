"""A page's shell commands run in order, on tiny data under the names that the docs use.

`oversquash` runs as written, but a training stops after one step, a sweep configures every run and
trains only the first, and the demo is small. The others would build, download or start this suite:

    pip        the extras exist. `make check-wheel` and `make check-bare` install for real
    make       the targets and variables exist
    python, pytest, sh    the files exist
    torchrun   its own parser accepts the line, and the command runs in one process
"""

import itertools
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from oversquash_ext._data.varmisuse.python import corpus
from oversquash_ext.cli import _sweep

from docs_support import blocks, each_page, prose
from relational_support import write_molecules, write_programs
from run_support import command, toy_tables, without_worker_processes, write_tables
from support import ROOT

PLACEHOLDERS = {"TYPE": "gin", "DEPTH": "2"}
ONE_STEP = ["--minutes", "0"]
BUDGETS = {
    **dict.fromkeys(["tree", "tu", "qm9", "varmisuse", "compare", "sweep"], ONE_STEP),
    "demo": ["--sizes", "16", "--epochs", "0"],
}


def write_packages(folder):
    for package, file in itertools.product("abcd", range(5)):
        (folder / package).mkdir(parents=True, exist_ok=True)
        body = f"    total = first * {file} + {ord(package)}\n    return total - second\n"
        (folder / package / f"file{file}.py").write_text(f"def add(first, second):\n{body}")
    return folder


@pytest.fixture
def readers_folder(served, monkeypatch, set_threads):
    """Is the working directory. `set_threads` undoes a `--threads`."""
    for name in ("ENZYMES", "NCI1", "FOLDER", "PATH", "path/to/NCI1", "path/to/ENZYMES"):
        write_tables(Path(name), toy_tables())
    for folder in (served, Path("FOLDER"), Path("path/to/qm9")):
        write_molecules(folder)
    write_programs(Path("path/to/graph-dataset"))
    packages = write_packages(Path("path/to/packages").absolute())
    monkeypatch.setattr(corpus, "standard_library", lambda: packages)
    plan = _sweep._plan
    monkeypatch.setattr(_sweep, "_plan", lambda *arguments: plan(*arguments)[:1])
    with without_worker_processes():
        yield


def oversquash(arguments):
    arguments = [PLACEHOLDERS.get(word, word) for word in arguments]
    status, out, err = command(*arguments, *BUDGETS.get(arguments[0], []))
    assert status == 0, f"oversquash {shlex.join(arguments)}\n{out}{err}"


def torchrun(arguments):
    launch = get_args_parser().parse_args(arguments)
    assert (launch.no_python, launch.training_script) == (True, "oversquash")
    oversquash(launch.training_script_args)


def pip(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert arguments[0] == "install"
    for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
        assert {*extras.split(",")} <= project["optional-dependencies"].keys()


def make(arguments):
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    for word in arguments:
        name, is_variable, _ = word.partition("=")
        assert f"$({name})" in makefile if is_variable else f"\n{name}:" in makefile, word


def python(arguments):
    files = filter(re.compile(r"(benchmarks|examples|python_tests|scripts)\b").match, arguments)
    assert [file for file in files if not (ROOT / file).exists()] == []


CHECKED = {"pip": pip, "make": make, "python": python, "pytest": python, "sh": python}
PROGRAMS = {"oversquash": oversquash, "torchrun": torchrun, **CHECKED}


def commands(text):
    """The words of each, less the variables set before it."""
    for line in re.split(r"\n|&&", text.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        if words := list(itertools.dropwhile(re.compile(r"[A-Z_]+=").match, words)):
            yield words


@each_page("sh")
def test_the_commands_run(page, readers_folder):
    script = "".join(block.code for block in blocks(page) if block.language == "sh")
    for program, *arguments in commands(script):
        assert program in PROGRAMS, f"this test does not know how to check {program}"
        PROGRAMS[program](arguments)


@each_page()
def test_commands_within_the_text_name_what_exists(page):
    quoted = re.findall(r"`([^`]*)`", prose(page))
    is_command = re.compile(rf"([A-Z_]+=\S+ )*({'|'.join(CHECKED)}|oversquash) ").match
    for text in filter(is_command, (" ".join(text.split()) for text in quoted)):
        for program, *arguments in commands(text):
            CHECKED.get(program, known_flags)(arguments)


def known_flags(arguments):
    names = list(itertools.takewhile(re.compile(r"[a-z][\w-]*").fullmatch, arguments))
    if names == ["sweep"]:  # Its flags follow an experiment's name.
        names.append("qm9")
    status, usage, _ = command(*names, "--help")
    assert status == 0, arguments
    flag = re.compile(r"--[\w-]+")
    assert {*flag.findall(" ".join(arguments))} <= {*flag.findall(usage)}, arguments
