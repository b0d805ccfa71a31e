import ast
import gzip
import json
import os
import random
import shutil
import textwrap
from pathlib import Path

import pytest

from oversquash_ext._data.varmisuse.python import corpus
from oversquash_ext._data.varmisuse.python.flow import Flow
from oversquash_ext._data.varmisuse.python.graph import sample_at, samples_of

from relational_support import write_programs
from run_support import command, disk_with_room_for, refuse, succeed

PACKAGES = ("json", "wsgiref", "html", "xmlrpc", "sqlite3")


def flow_at(source, line, name):
    """For each type of edge, the lines that `name` would be linked to at the SLOT on `line`."""
    function = ast.parse(textwrap.dedent(source).strip()).body[0]
    (slot,) = (n for n in ast.walk(function) if getattr(n, "id", "") == "SLOT" and n.lineno == line)
    (flow := Flow({"a", "b"}, slot)).visit(function)
    lines = {}
    for kind, variable, node in flow.at_slot:
        if variable == name:
            lines.setdefault(kind, set()).add(node.lineno)
    return lines


def test_flow_through_branches():
    source = """
    def f(a, b):
        if b:
            a = 1
            print(SLOT)
        elif a:
            return a
        else:
            print(SLOT)
        print(SLOT)
    """
    assert flow_at(source, 4, "b") == {"LastUse": {2}, "LastWrite": {1}, "GuardedBy": {2}}
    assert flow_at(source, 8, "a") == {"LastUse": {5}, "LastWrite": {1}, "GuardedByNegation": {5}}
    assert flow_at(source, 9, "a") == {"LastUse": {3, 5}, "LastWrite": {1, 3}}


def test_flow_through_loops_and_handlers():
    source = """
    def f(b):
        for x in b:
            print(SLOT)
            if x:
                a = 1
                continue
            if not x:
                a = 2
                break
            a = 3
        try:
            print(SLOT)
            a = 4
            a = 5
        except Exception:
            print(SLOT)
    """
    assert flow_at(source, 3, "a")["LastWrite"] == {5, 10}
    assert flow_at(source, 12, "a")["LastWrite"] == {5, 8, 10}
    assert flow_at(source, 16, "a")["LastWrite"] == {5, 8, 10, 13, 14}


def test_nothing_but_the_answer_depends_on_the_blanked_variable(monkeypatch):
    compared = []

    def compare(function, flow, candidates):
        sample, right = sample_at(function, flow, candidates), flow.slot.id
        flow.slot.id = next(name for name in candidates if name != right)
        (other := Flow(flow.variables, flow.slot)).visit(function)
        assert sample_at(function, other, candidates)["ContextGraph"] == sample["ContextGraph"]
        flow.slot.id = right
        compared.append(sample)

    monkeypatch.setattr("oversquash_ext._data.varmisuse.python.graph.sample_at", compare)
    tree = ast.parse((corpus.standard_library() / "json/decoder.py").read_text())
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        list(samples_of(function, random.Random(0)))
    assert len(compared) > 50
    assert len({kind for sample in compared for kind in sample["ContextGraph"]["Edges"]}) == 10


@pytest.fixture
def source(tmp_path):
    for package in PACKAGES:
        shutil.copytree(
            corpus.standard_library() / package,
            tmp_path / "source" / package,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    return tmp_path / "source"


def samples_in(folder, split):
    with gzip.open(folder / f"graphs-{split}/python.jsonl.gz") as lines:
        return list(map(json.loads, lines))


def test_the_splits_share_no_file_and_the_unseen_no_package(tmp_path, source):
    (source / "json/old.py").write_text("print 'Python 2'")
    (source / "json/hex.py").write_text("# coding: hex")
    (source / "json/deep.py").write_text("-" * 100_000 + "1")
    os.mkfifo(source / "json/pipe.py")
    report = succeed("varmisuse-data", tmp_path / "out", "--source", source, "--samples", 100)
    assert sorted(report["unread"]) == [f"json/{n}.py" for n in ("deep", "hex", "old", "pipe")]
    splits = [samples_in(tmp_path / "out", s) for s in ("train", "valid", "test", "testonly")]
    assert list(map(len, splits)) == list(report["samples"].values())
    assert len(splits[0]) == 60
    files = [{sample["filename"] for sample in own} for own in splits]
    assert len(set.union(*files)) == sum(map(len, files))
    *seen, unseen = ({name.split("/")[0] for name in own} for own in files)
    assert unseen == set(report["unseen_packages"])
    assert not unseen & set.union(*seen)

    for path in filter(Path.is_file, source.rglob("*.py")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    succeed("varmisuse-data", tmp_path / "again", "--source", source, "--samples", 100)
    for path in (tmp_path / "out").glob("*/*.gz"):
        assert path.read_bytes() == (tmp_path / "again" / path.parent.name / path.name).read_bytes()


def test_nothing_is_overwritten_or_left_half_made(tmp_path, source):
    assert "is not empty" in refuse("varmisuse-data", source)
    out = ("varmisuse-data", tmp_path / "out", "--source")
    assert "No such file" in refuse(*out, tmp_path / "none")
    assert "too little code" in refuse(*out, source / "html")
    with disk_with_room_for(1000):
        assert "File too large" in refuse(*out, source, "--samples", 100)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_the_smoke_preset_needs_no_data_and_says_whose_they_are(tmp_path):
    status, out, err = command("varmisuse", "--preset", "smoke", "--fa", "--out", tmp_path)
    assert status == 0, err
    assert "made from Python source, not the paper's data" in out
    rows = succeed("report", tmp_path)["tables"]["table-3"]
    assert [row["data"] for row in rows] == ["Python, not the paper's"] * 2


def test_functions_that_differ_only_in_what_samples_leave_out_are_used_once(tmp_path):
    for number in range(30):
        (package := tmp_path / "source" / f"p{number % 5}").mkdir(parents=True, exist_ok=True)
        (package / f"m{number}.py").write_text(
            f'def shared(a: T{number}, b):\n    """Number {number}."""\n    return a  # {number}\n'
            f"def own{number}(a, b):\n    return b\n"
        )
    succeed("varmisuse-data", tmp_path / "out", "--source", tmp_path / "source", "--samples", 1000)
    text = b"".join(gzip.decompress(path.read_bytes()) for path in tmp_path.glob("out/*/*.gz"))
    assert (text.count(b'"shared"'), text.count(b'"own')) == (1, 30)


def test_a_run_keeps_the_samples_of_an_earlier_release(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus, "generate", lambda source, out, count: write_programs(out))
    flags = ("varmisuse", "--preset", "smoke", "--layers", 1, "--out", tmp_path / "run")
    with monkeypatch.context() as earlier:
        earlier.setattr(corpus, "_CACHE_VERSION", 1)
        succeed(*flags, "--minutes", 0)
    monkeypatch.delattr(corpus, "generate")
    assert succeed(*flags)["periods"] == 2
