import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path

from oversquash_ext._data.qm9 import files as qm9_files
from oversquash_ext._data.qm9.files import load_molecules, read_molecules

from relational_support import toy_molecules, write_molecules, write_records
from run_support import refuse, succeed
from support import real_data

SMOKE = ("qm9", "--preset", "smoke", "--layers", 1, "--epochs", 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"graph": [[0, 1, 3]]}, "the bond [0, 1, 3] names an atom outside 0 to 2"),
        ({"graph": [[-1, 1, 0]]}, "names an atom outside"),
        ({"graph": [[0.5, 1, 0]]}, "names an atom outside"),
        ({"graph": [[0, 0, 1]]}, "a bond's type must be 1 to 4, not 0"),
        ({"graph": [[0, 1, 1], [1, 1, 0]]}, "the bond [1, 1, 0] is a loop or a repeat"),
        ({"graph": [[2, 1, 2]]}, "is a loop or a repeat"),
        ({"targets": [[-(2**63)]] * 13}, "beyond ±1,000,000,000"),
        ({"targets": [[10**400]] * 13}, "beyond ±1,000,000,000"),
        ({"graph": [[0, 1]]}, "graph must be a list of lists of 3 numbers"),
        ({"graph": None}, "graph must be a list, not null"),
        ({"node_features": []}, "must have 1 to 1,000 atoms"),
        ({"node_features": [[0] * 15, [0] * 14]}, "lists of 15 numbers"),
        ({"node_features": [["1"] * 15] * 3}, "lists of 15 numbers"),
        ({"node_features": [[1e39] * 15] * 3}, "not finite"),
        ({"targets": [[math.nan]] * 13}, "targets holds a number that is not finite"),
        ({"targets": [[-1e38]] * 13}, "beyond ±1,000,000,000"),
        ({"targets": [[0]] * 12}, "13 targets, not 12"),
    ],
    ids=range(17),
)
def test_a_bad_molecule(tmp_path, change, message):
    molecules = toy_molecules(4)
    molecules[2] |= change
    write_records(write_molecules(tmp_path) / "valid.jsonl.gz", molecules)
    error = refuse(*SMOKE, "--data", tmp_path)
    assert "valid.jsonl.gz, line 3: " in error
    assert message in error


def test_test_molecules_that_overflow(tmp_path):
    molecule = toy_molecules(1)[0] | {"node_features": [[1e9] * 15]}
    write_records(write_molecules(tmp_path) / "test.jsonl.gz", [molecule])
    flags = ("--data", tmp_path, "--precision", "float16", "--out", tmp_path / "run")
    assert "test error is not finite in float16" in refuse(*SMOKE, *flags)


def test_a_folder_that_lacks_something(tmp_path):
    assert "cannot open the folder" in refuse(*SMOKE, "--data", tmp_path / "none")
    assert "has no train.jsonl.gz" in refuse(*SMOKE, "--data", tmp_path)
    write_records(write_molecules(tmp_path) / "test.jsonl.gz", [])
    assert "holds no molecules" in refuse(*SMOKE, "--data", tmp_path)
    write_records(tmp_path / "Train.jsonl", toy_molecules(1))
    assert "keep one of them" in refuse(*SMOKE, "--data", tmp_path)


def test_the_cache_follows_the_content_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path / "cache"))
    path = write_records(tmp_path / "f.jsonl", toy_molecules(5))
    first = load_molecules(path)
    with monkeypatch.context() as patch:
        patch.delattr(qm9_files, "read_molecules")
        torch.testing.assert_close(load_molecules(path), first)
    next(tmp_path.glob("cache/qm9/*.pt")).write_bytes(b"damaged")
    torch.testing.assert_close(load_molecules(path), first)
    write_records(path, toy_molecules(6))
    monkeypatch.setenv("OVERSQUASH_CACHE", os.devnull)
    assert len(load_molecules(path).targets) == 6


def test_the_files_are_downloaded_once_and_only_whole(served):
    whole = (write_molecules(served) / "test.jsonl.gz").read_bytes()
    (served / "test.jsonl.gz").write_bytes(whole[:-20])
    error = refuse(*SMOKE)
    assert "not a whole gzip file" in error
    assert not Path(error.split("save it as ")[1].split(",")[0]).exists()
    (served / "test.jsonl.gz").write_bytes(whole)
    (served / "train.jsonl.gz").unlink()
    assert succeed(*SMOKE)["config"]["data"]["train"] == 60


def test_diameters_against_shortest_paths(tmp_path):
    records = toy_molecules(40)
    records[5]["graph"].pop()
    records[6]["graph"].append([0, 1, 6])
    expected = []
    for record in records:
        bonds, size = np.array(record["graph"], int).reshape(-1, 3), len(record["node_features"])
        matrix = coo_array((bonds[:, 1], (bonds[:, 0], bonds[:, 2])), (size, size)).toarray()
        expected.append(shortest_path(matrix, directed=False, unweighted=True).max())
    for split in ("train", "valid", "test"):
        path = write_records(tmp_path / f"{split}.jsonl", records)
    assert read_molecules(path).diameters().tolist() == expected
    report = succeed("qm9", "--data", tmp_path, "--coverage")
    assert (report["molecules"], report["disconnected"]) == (120, 3)
    assert report["covered"][1] == {"depth": 2, "share": np.mean(np.array(expected) <= 2)}


def test_the_original_validation_file_has_the_published_sizes_and_diameter():
    molecules = read_molecules(real_data("qm9") / "valid.jsonl.gz")
    assert [len(part) for part in molecules[:3]] == [180_560, 186_733, 10_000]
    diameters = molecules.diameters()
    assert (diameters.mean(), diameters.std()) == pytest.approx((6.35, 0.91), abs=0.02)
