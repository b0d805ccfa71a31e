"""A small file cannot cost much memory, nor one without an end much time."""

import gzip
import os
import zipfile

import pytest
import torch

from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._data import text as text_files
from oversquash_ext._data.qm9.files import read_molecules
from oversquash_ext._data.tu import folds as tu_folds
from oversquash_ext._data.tu import table as tu_table
from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext._data.tu.files import File
from oversquash_ext._tools.diagnose.source import ReadOptions, read_source
from oversquash_ext.training import _formats

from relational_support import toy_molecules, write_molecules, write_records
from run_support import allocating_less_than, refuse, toy_tables, write_tables

TREE = ("tree", "--preset", "smoke", "--dim", 4, "--depth", 2)
MEGABYTE = 2**20


@pytest.fixture
def tu(tmp_path):
    return write_tables(tmp_path / "TOY", toy_tables())


@pytest.mark.parametrize("name", ["edges.gz", "valid.jsonl.gz"])
def test_a_gzip_bomb(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_files, "ANY_RATIO_UP_TO", MEGABYTE)
    (path := tmp_path / name).write_bytes(gzip.compress(b"1 2\n" * MEGABYTE))
    assert f"{path} unpacks to more than 400 times" in refuse("diagnose", path)


def test_a_zip_bomb(tu, monkeypatch):
    monkeypatch.setattr(text_files, "ANY_RATIO_UP_TO", MEGABYTE)
    with zipfile.ZipFile(path := tu.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("TOY_A.txt", "1,2\n" * MEGABYTE)
    with allocating_less_than(MEGABYTE), pytest.raises(UserError, match=r"A\.txt unpacks to more"):
        read_dataset(path, 0)


def test_a_checkpoint_that_is_larger_than_its_file(tmp_path):
    _formats.write_checkpoint(plain := tmp_path / "plain.pt", {"model": torch.zeros(10_000)})
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "bomb.pt", "w") as bomb:
        for part in source.infolist():
            bomb.writestr(part, source.read(part), zipfile.ZIP_DEFLATED)
            part.external_attr = 0  # As torch writes it.
    with pytest.raises(UserError, match=r"bomb\.pt is damaged"):
        _formats.read_checkpoint(tmp_path / "bomb.pt")


def test_one_huge_line(tu):
    (tu / "TOY_A.txt").write_text("1,2\n" + "1," * 8 * MEGABYTE)
    with allocating_less_than(8 * MEGABYTE), pytest.raises(UserError, match="line 2 has over"):
        read_dataset(tu, 0)


def test_a_table_of_many_blocks_holds_little_but_its_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(tu_table, "_BLOCK", 1000)
    (path := tmp_path / "A.txt").write_text(text := "".join(f"{n},7\n\n" for n in range(20_000)))
    with allocating_less_than(4 * 8 * 40_000):
        table = tu_table.Table(File(path))
    assert table.values.tolist() == [[n, 7] for n in range(20_000)]
    path.write_text(text + "1,2,3\n" * 1000)
    with pytest.raises(UserError, match=r"line 40001 .*found 3"):
        tu_table.Table(File(path))


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (tu_table, "MAX_VALUES", "TOY_A.txt has more than 100 numbers"),
        (tu_folds, "MAX_FOLD_FILE_BYTES", "TOY_splits.json has 101 bytes, and the limit is 100"),
    ],
)
def test_the_limits_of_a_tu_set(tu, monkeypatch, module, limit, message):
    (tu / "TOY_splits.json").write_text(" " * 101)
    monkeypatch.setattr(module, limit, 100)
    assert message in refuse("tu", "--data", tu)


def test_a_huge_run_file(tmp_path):
    with (tmp_path / "run.json").open("wb") as file:
        file.truncate(_formats.MAX_JSON_BYTES + 1)
    assert "run.json has 67,108,865 bytes" in refuse(*TREE, "--out", tmp_path)


def test_large_node_ids_cost_nothing(tu):
    read_dataset(tu, 0)  # Its first call imports modules.
    (edges := tu / "TOY_A.txt").write_text("1, 2000000000\n")
    with allocating_less_than(MEGABYTE), pytest.raises(UserError, match="has only 156 nodes"):
        read_dataset(tu, 0)
    read_source(edges, table := ReadOptions(format="table"))  # Imports pandas.
    with allocating_less_than(MEGABYTE):
        assert read_source(edges, table).num_nodes == 2


def test_one_long_text_among_numbers(tmp_path):
    features = [["a" * 100_000] * 15, *[[0] * 15] * 999]
    path = write_records(tmp_path / "f.jsonl", [toy_molecules(1)[0] | {"node_features": features}])
    with allocating_less_than(64 * MEGABYTE), pytest.raises(UserError, match="15 numbers each"):
        read_molecules(path)


def test_deep_nesting(tu):
    nested = []
    for _ in range(100_000):
        nested = [nested]
    assert brief(nested) == "[" * 37 + "..."
    for name in ("TOY_splits.json", "run.json"):
        (tu / name).write_text("[" * 100_000)
    assert "TOY_splits.json is not JSON" in refuse("tu", "--data", tu)
    assert "run.json is damaged" in refuse(*TREE, "--out", tu)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("TOY_A.txt", "tu --data ."),
        ("TOY.zip", "tu --data TOY.zip"),
        ("test.jsonl.gz", "qm9 --data ."),
        ("run.json", "tree --out ."),
    ],
)
def test_a_pipe_in_place_of_a_file(tu, monkeypatch, name, flags):
    monkeypatch.chdir(write_molecules(tu))
    (tu / name).unlink(missing_ok=True)
    os.mkfifo(tu / name)
    assert f"{name} is not an ordinary file" in refuse(*flags.split())
