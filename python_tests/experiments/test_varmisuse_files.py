import gzip
import json
import sqlite3
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext._data import records as json_records
from oversquash_ext._data.records import read_records
from oversquash_ext._data.varmisuse.labels import character_codes, subtokens
from oversquash_ext._data.varmisuse.samples import parse_sample
from oversquash_ext._data.varmisuse.store import Store, prepare

from relational_support import toy_programs, write_programs, write_records
from run_support import allocating_less_than, command, refuse, succeed
from support import real_data

SMOKE = ("varmisuse", "--preset", "smoke", "--epochs", 1)


@pytest.mark.parametrize(
    ("label", "parts"),
    [
        ("HTTPServer", "http server"),
        ("parseXML2Json", "parse xml 2 json"),
        ("_max__len  now_max", "max len now"),
        ("@class.Name", "class name"),
        ('"it\'s $5"', "it s 5"),
        ("<SLOT>", "<slot>"),
        ("a-b.-c", "a-b .-c"),
        ("größeÄnderung", "größeänderung"),
        ("Return", "return"),
        ("return", ""),
        ("+=", ""),
        ("", ""),
    ],
)
def test_subtokens_as_dpu_utils_splits_them(label, parts):
    assert subtokens(label) == tuple(parts.split())


def test_character_codes():
    assert list(character_codes("aZ09,} é")) == [2, 27, 28, 37, 38, 69, 1, 1] + [0] * 11
    assert list(character_codes("b" * 30)) == [3] * 19
    assert len(character_codes("İ" * 30)) == 19  # Its lower case is two characters.


def test_subtoken_nodes_and_the_candidates_that_are_scored():
    (record,) = toy_programs(6)[5:]
    for number, candidate in enumerate(record["SymbolCandidates"]):
        candidate["IsCorrect"] = number == 6
    record["ContextGraph"]["Edges"]["SomethingNew"] = "ignored"
    sample = parse_sample(record)
    assert sample.scored.tolist() == [0, 15, 9, 10, 11, 12]
    added = ["<slot>", "if", "statement", "x", "item", "count", "y", "2", "max", "len", "value"]
    codes = [bytes(row) for row in sample.characters[sample.labels[17:]]]
    assert codes == [character_codes(label) for label in [*added, "k", "n"]]
    assert [(u, kind) for u, v, kind in sample.edges.tolist() if v == 21] == [(3, 10), (10, 10)]
    # The first five in the file, their uses, and the subtoken x.
    assert sample.off_star.tolist() == [2, 3, 4, 5, 6, 9, 10, 11, 12, 13, 20]


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ("ContextGraph", [], "ContextGraph must be an object"),
        ("ContextGraph NodeLabels", {"0": "a", "2": "b"}, "from 0, but lacks '1'"),
        ("ContextGraph NodeLabels", {}, "1 to 200,000 nodes"),
        ("ContextGraph NodeLabels", {"0": None}, "the label of node 0 must be text"),
        ("ContextGraph Edges Child", [[0, 9]], "the Child edge [0, 9] names a node outside 0 to 8"),
        ("ContextGraph Edges Child", [[-1, 0]], "names a node outside"),
        ("ContextGraph Edges LastUse", [[0, 1.5]], "must be [source, target], not [0, 1.5]"),
        ("ContextGraph Edges LastUse", [[0, 1, 2]], "must be [source, target]"),
        ("ContextGraph Edges ReturnsTo", {}, "ReturnsTo must be a list"),
        ("SlotDummyNode", 9, "SlotDummyNode is 9, outside"),
        ("SlotDummyNode", True, "SlotDummyNode must be an integer"),
        ("SymbolCandidates", [], "IsCorrect true, not 0"),
        ("SymbolCandidates", [3], "must be an object"),
        ("SymbolCandidates", [{"SymbolDummyNode": 1}], "SymbolName is missing"),
        (
            "SymbolCandidates",
            [{"SymbolDummyNode": 1, "SymbolName": "", "IsCorrect": True}] * 2,
            "IsCorrect true, not 2",
        ),
    ],
    ids=range(15),
)
def test_a_bad_sample_is_refused_before_training(tmp_path, keys, value, message):
    programs = toy_programs(3)
    owner, (*outer, last) = programs[1], keys.split()
    for key in outer:
        owner = owner[key]
    owner[last] = value
    write_records(write_programs(tmp_path) / "graphs-testonly" / "more.jsonl.gz", programs)
    error = refuse(*SMOKE, "--data", tmp_path, "--out", tmp_path / "run")
    assert "more.jsonl.gz, line 2: " in error
    assert message in error
    assert not (tmp_path / "run").exists()


def test_the_release_layout_keeps_three_projects_unseen(tmp_path):
    root = tmp_path / "graph-dataset"
    for project in ("akka.net", "Humanizer", "lean", "Ninject"):
        for split, count in {"graphs-train": 5, "Graphs-Valid": 3, "graphs-test": 2}.items():
            programs = toy_programs(count)
            for program in programs:
                program["ContextGraph"]["NodeLabels"]["1"] = project + split
            write_records(root / project / split / "0.gz", programs, as_list=True)
    for stray in ("LICENSE", "lean/graphs-test/._0.gz", "akka.net/graphs-train/notes.txt"):
        (root / stray).write_text("no samples")
    write_records(root / "akka.net/graphs/all.gz", toy_programs(9), as_list=True)
    write_records(root / "akka.net/graphs-test/1.gz", [], as_list=True)
    write_records(root / "lean/graphs-test/1.gz", toy_programs(7), as_list=True)
    report = succeed(*SMOKE, "--data", tmp_path, "--out", tmp_path / "run")
    counts = [report["config"]["data"][split] for split in ("train", "valid", "seen", "unseen")]
    assert counts == [10, 6, 4, 11]
    assert report["departures"][0] == "10 training graphs, not the paper's data"


def test_only_the_unseen_split_may_be_missing(tmp_path):
    flags = (*SMOKE, "--data", tmp_path / "data", "--out", tmp_path / "run")
    assert "cannot open the folder" in refuse(*flags)
    (write_programs(tmp_path / "data") / "graphs-testonly/chunk.jsonl.gz").unlink()
    assert succeed(*flags)["unseen_accuracy"] is None
    assert "none" in command(*flags)[1]
    valid = write_records(tmp_path / "data/graphs-valid/chunk.jsonl.gz", [])
    assert "graphs-valid/ of" in refuse(*flags)
    valid.unlink()
    assert "has no .gz, .json or .jsonl files in graphs-valid/" in refuse(*flags)


def test_the_store_gives_back_what_was_read_and_names_a_damaged_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path / "50% #1?"))
    records = toy_programs(9, seed=7)
    files = [write_records(tmp_path / f"{n}.gz", records[n : n + 3]) for n in (0, 3, 6)]
    (store := Store(files)).keep(torch.tensor([8, 0, 4]))
    expected = [parse_sample(records[n]) for n in (4, 8)]
    np.testing.assert_equal(store.read(torch.tensor([2, 0])), expected)
    prepare(files[0]).write_bytes(b"damaged" * 1000)
    with pytest.raises(UserError, match="Delete it"):
        Store(files)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM samples WHERE rowid = 3",
        "UPDATE samples SET rowid = 7 WHERE rowid = 1",
        "UPDATE samples SET nodes = nodes + 1",
        "UPDATE samples SET edges = NULL",
        "PRAGMA user_version = 0",
    ],
)
def test_a_cache_whose_damage_sqlite_does_not_see(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path))
    path = write_records(tmp_path / "f.json", toy_programs(3))
    with closing(sqlite3.connect(prepare(path), isolation_level=None)) as connection:
        connection.execute(damage)
    with pytest.raises(UserError, match="Delete it"):
        Store([path]).read(torch.arange(2))


@pytest.mark.parametrize("as_list", [False, True])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, as_list):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARACTERS", 2**16)
    records = toy_programs(200)
    for number, record in enumerate(records):
        record["ContextGraph"]["NodeLabels"]["1"] = f"{number}{'f' * 40_000}"
    path = write_records(tmp_path / "long.json", records, as_list)
    with allocating_less_than(path.stat().st_size / 8):
        assert len(Store([path]).sizes) == 200


def test_a_real_sample():
    (sample,) = read_records(real_data("varmisuse") / "commandline_sample.json", parse_sample)
    stored = sample.edges[sample.edges[:, 2] < 10]
    assert (len(stored), len(set(stored[:, 2])), stored[:, :2].max()) == (58, 7, 35)
    assert sample.scored.tolist() == [0, 1, 2, 3]
    assert {1, 2, 3, 7, 10, 14, 23} < set(sample.off_star)


def test_real_graphs_of_another_task_lack_only_the_slot():
    path = real_data("varmisuse") / "exprs-graph.0.jsonl.gz"
    with pytest.raises(UserError, match="line 1: SlotDummyNode is missing"):
        Store([path])
    candidate = {"SymbolDummyNode": 0, "SymbolName": "", "IsCorrect": True}
    samples = read_records(
        path, lambda r: parse_sample(r | {"SlotDummyNode": 1, "SymbolCandidates": [candidate]})
    )
    with gzip.open(path) as lines:
        for sample, line in zip(samples, lines, strict=True):
            listed = json.loads(line)["ContextGraph"]["Edges"]
            counts = Counter(kind for kind in sample.edges[:, 2].tolist() if kind < 10)
            assert sorted(counts.values()) == sorted(filter(None, map(len, listed.values())))
