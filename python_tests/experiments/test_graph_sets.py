import gzip
import json
import os
from pathlib import Path

import pytest
import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.graph_set import read_graph_set
from oversquash_ext._tools.diagnose.source import read_source

NAN = float("nan")
# A path of three nodes, a lone node, and a pair.
OGB = {
    "raw/num-node-list": "3\n1\n2\n",
    "raw/num-edge-list": "2\n0\n1\n",
    "raw/edge": "0,1\n1,2\n1,0\n",
    "raw/node-feat": "5,0\n6,0\n7,0\n8,1\n9,2\n10,2\n",
    "raw/edge-feat": "0.5\n1.5\n2.5\n",
    "raw/graph-label": "1,\n,\n0,1\n",
    "split/scaffold/train": "2\n",
    "split/scaffold/valid": "0\n",
    "split/scaffold/test": "1\n",
}
MUTUAL = {"raw/num-edge-list": "3\n0\n0\n", "raw/edge": "0,1\n1,0\n1,2\n"}
MOLECULES = [
    {"atoms": [6, 7, 8], "graph": [[0, 1, 1], [1, 2, 2]], "labels": [1, 0]},
    {"atoms": [16], "graph": [], "labels": [0, None]},
    {"atoms": [6, 6], "graph": [[1, 4, 0]], "labels": [0, 1]},
]
BOTH_WAYS = [[0, 1, 1, 2, 5, 4], [1, 0, 2, 1, 4, 5]]


def write_ogb(root, changes=None, suffix=".csv.gz"):
    for stem, text in (OGB | (changes or {})).items():
        if text is not None:
            (path := root / (stem + suffix)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(text.encode()) if "gz" in suffix else text.encode())
    return root


def write_molecules(root, molecules=MOLECULES, test=(1,)):
    text = "".join(json.dumps(molecule) + "\n" for molecule in molecules)
    (root / "graphs.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    (root / "splits.json").write_text(json.dumps({"train": [2], "val": [0], "test": test}))
    return root


def assert_labels(found, expected):
    torch.testing.assert_close(found.y, torch.tensor(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("suffix", "inner"), [(".csv.gz", ""), (".csv", "raw")])
def test_an_ogb_folder_of_graphs(tmp_path, suffix, inner):
    found = read_graph_set(write_ogb(tmp_path / "ogbg_molhiv", suffix=suffix) / inner)
    assert (found.name, found.sizes.tolist(), found.notes) == ("ogbg_molhiv", [3, 1, 2], [])
    assert found.edge_index.tolist() == BOTH_WAYS
    assert found.edge_attr[:, 0].tolist() == [0.5, 0.5, 1.5, 1.5, 2.5, 2.5]
    assert (found.x.dtype, found.x[:, 0].tolist()) == (torch.int64, [5, 6, 7, 8, 9, 10])
    assert_labels(found, [[1, NAN], [NAN, NAN], [0, 1]])
    assert [part.tolist() for part in found.splits[0]] == [[2], [0], [1]]


def test_an_ogb_folder_of_directed_edges_and_labelled_nodes(tmp_path):
    labels = {"raw/graph-label": None, "raw/node-label": "\n1\n2\n\n0\nnan\n"}
    found = read_graph_set(write_ogb(tmp_path / "ogbn_arxiv", labels))
    assert (found.is_directed, found.labels_nodes) == (True, True)
    assert found.edge_index.tolist() == [[0, 1, 5], [1, 2, 4]]
    assert_labels(found, [[NAN], [1], [2], [NAN], [0], [NAN]])


def test_the_direction_of_an_unknown_ogb_set(tmp_path):
    assert read_graph_set(write_ogb(tmp_path)).edge_index.tolist() == BOTH_WAYS
    write_ogb(tmp_path, MUTUAL)
    assert read_graph_set(tmp_path, direction="directed").edge_index.size(1) == 3
    found = read_graph_set(tmp_path, direction="undirected")
    assert found.edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]
    assert found.edge_attr[:, 0].tolist() == [0.5, 1.5, 2.5, 2.5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (MUTUAL, "--direction"),
        ({"raw/edge": "0,1\n1,2\n"}, "edge.csv.gz has 2 rows.*cut short"),
        ({"raw/edge": "0,1\n1,2\n1,0.5"}, "2 whole numbers"),
        ({"raw/graph-label": "1,\n,\n0"}, "its last row is shorter"),
        ({"raw/edge": "0,1\n1,2\n4,5\n"}, "row 3: the edge names a node"),
        ({"raw/edge": "u,v\n0,1\n1,2\n1,0\n"}, "no header"),
        ({"raw/num-node-list": "3\n1\n2000000000\n"}, "must count 1 to"),
        ({"raw/num-node-list": None}, "has no num-node-list"),
        ({"raw/node-feat": OGB["raw/node-feat"][:-2]}, "missing"),
        ({"raw/graph-label": "1\n0\n"}, "has 2 rows"),
        ({"raw/triplet-type-list": "a,b,c\n"}, "heterogeneous"),
        ({"split/scaffold/test": "2\n"}, "number 2 twice"),
        ({"split/random/test": "1\n"}, "random, scaffold; choose one with --split"),
    ],
)
def test_refused_ogb_folders(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        read_graph_set(write_ogb(tmp_path, changes))


def test_the_structure_needs_no_readable_labels(tmp_path):
    source = read_source(write_ogb(tmp_path / "code2", {"raw/graph-label": "get x\nrun\nset\n"}))
    assert source.description.endswith("6 nodes and 3 directed edges")
    assert (source.batch.tolist(), source.node_name(5)) == ([0, 0, 0, 1, 2, 2], "1")


@pytest.mark.parametrize("inner", ["", "graphs.jsonl.gz"])
def test_molecules(tmp_path, inner):
    found = read_graph_set(write_molecules(tmp_path) / inner)
    assert (found.name, found.edge_index.tolist()) == (tmp_path.name, BOTH_WAYS)
    assert found.x[:, 0].tolist() == [6, 7, 8, 16, 6, 6]
    assert found.edge_attr[:, 0].tolist() == [1, 1, 2, 2, 4, 4]
    assert_labels(found, [[1, 0], [0, NAN], [0, 1]])
    assert [part.tolist() for part in found.splits[0]] == [[2], [0], [1]]


@pytest.mark.parametrize(
    ("change", "test", "message"),
    [
        ({"graph": [[0, 1, 2]]}, [1], "line 3: a bond names an atom outside"),
        ({"graph": [[0, 1, 1], [1, 1, 0]]}, [1], "a loop or a repeat"),
        ({"graph": [[0, 1]]}, [1], "each .atom, type, atom"),
        ({"atoms": [6, "C"]}, [1], "whole numbers"),
        ({"labels": [1]}, [1], "1 labels, some 2"),
        ({"labels": [1, 1e99]}, [1], "finite"),
        ({}, [1, 3], "cut short"),
    ],
)
def test_refused_molecules(tmp_path, change, test, message):
    with pytest.raises(UserError, match=message):
        read_graph_set(write_molecules(tmp_path, [*MOLECULES[:2], MOLECULES[2] | change], test))


@pytest.mark.skipif("OVERSQUASH_DATA" not in os.environ, reason="needs the real data")
def test_published_totals():
    found = read_graph_set(Path(os.environ["OVERSQUASH_DATA"], "peptides-func"))
    assert (len(found.x), found.edge_index.size(1)) == (2_344_859, 4_773_974)
    assert (found.y.shape, list(map(len, found.splits[0]))) == ((15_535, 10), [10_873, 2331, 2331])
    found = read_graph_set(Path(os.environ["OVERSQUASH_DATA"], "ENZYMES"))
    assert (len(found.x), found.y.shape, len(found.splits)) == (19_580, (600, 1), 10)
