import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.io import read_tu_data

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.splits import draw_folds
from oversquash_ext._data.tu import download
from oversquash_ext._data.tu import files as tu_files
from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext.experiments.tu import _run

from run_support import command, refuse, succeed, toy_tables, write_tables
from support import real_data

TABLES = toy_tables(attributes=True)


def read(folder, tables=TABLES, **style):
    return read_dataset(write_tables(folder, tables, **style), 0)


def content(data):
    return data.summary()["sha256"]


def without(*parts):
    return {part: rows for part, rows in TABLES.items() if part not in parts}


def test_labels_and_attributes(tmp_path):
    data = read(tmp_path)
    assert (data.graphs.x.size(1), data.graphs.labels[:2].tolist()) == (4, [0, 1])
    assert data.graphs.x[:, :3].argmax(1, keepdim=True).tolist() == TABLES["node_labels"]
    assert data.graphs.x[:, 3:].tolist() == TABLES["node_attributes"]
    assert sorted((data.graphs.edges.T + 1).tolist()) == sorted(TABLES["A"])


@pytest.mark.parametrize(
    "style",
    [
        *({"separator": separator} for separator in [",", " ", "\t", ";", " ,\t", "   "]),
        *({"end": end} for end in ["\r\n", "\r", "\n\n", " \n \t\n", ",\n", " # note\n"]),
    ],
    ids=str,
)
def test_other_separators_and_line_ends(tmp_path, style):
    assert content(read(tmp_path / "other", **style)) == content(read(tmp_path / "clean"))


@pytest.mark.parametrize(
    "respell",
    [
        lambda path: path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes()),
        lambda path: path.write_text(path.read_text().rstrip()),
        lambda path: path.rename(path.with_name(path.name.upper())),
        lambda path: path.rename(path.with_name(path.name.lower())),
        lambda path: shutil.copy(path, path.with_name(f"._{path.name}")),
        lambda path: path.rename(path.parent / "raw" / path.name),
    ],
    ids=["BOM", "no last newline", "upper case", "lower case", "macOS litter", "PyG's cache"],
)
def test_other_ways_to_save_the_files(tmp_path, respell):
    expected = content(read(tmp_path))
    (tmp_path / "raw").mkdir()
    for path in list(tmp_path.glob("*.txt")):
        respell(path)
    assert content(read_dataset(tmp_path, 0)) == expected


@pytest.mark.parametrize("number", ["{:.18e}", '"{}"'])
def test_other_ways_to_write_a_number(tmp_path, number):
    tables = {part: [map(number.format, row) for row in rows] for part, rows in TABLES.items()}
    assert content(read(tmp_path / "other", tables, separator=",")) == content(read(tmp_path))


def test_nodes_in_any_order(tmp_path):
    tables = {
        "A": [[1, 3], [3, 1], [2, 5], [5, 2]],
        "graph_indicator": [[2], [1], [2], [3], [1]],
        "graph_labels": [[7], [8], [7]],
        "node_attributes": [[1], [2], [3], [4], [5]],
    }
    batch = read(tmp_path, tables).graphs.batch(torch.tensor([2, 1, 0]))
    assert batch.x.flatten().tolist() == [4, 1, 3, 2, 5]
    assert batch.edges.edge_index.tolist() == [[1, 2, 3, 4], [2, 1, 4, 3]]


@pytest.mark.parametrize(
    ("edges", "note"),
    [
        (TABLES["A"] + TABLES["A"][:3], "merged 3 repeated edges"),
        (TABLES["A"] + [[4, 4]], "dropped 1 self loops"),
        (TABLES["A"][::2], f"added the reverse of {len(TABLES['A']) // 2} edges"),
        (TABLES["A"][::-1], "no fold file"),
    ],
)
def test_edges_as_people_list_them(tmp_path, edges, note):
    data = read(tmp_path / "other", TABLES | {"A": edges})
    assert data.assumptions[0].startswith(note)
    assert content(data) == content(read(tmp_path))


def test_a_bare_set_trains_and_says_what_was_assumed(tmp_path):
    tables = without("node_labels", "node_attributes") | {"A": TABLES["A"] * 2}
    flags = (
        "--data",
        write_tables(tmp_path, tables),
        "--preset",
        "smoke",
        "--out",
        tmp_path / "run",
    )
    report = succeed("tu", *flags)
    assert (report["graphs"], report["nodes"], report["features"]) == (30, 156, 1)
    assert [note.split()[:2] for note in report["assumptions"]] == [
        ["no", "node"],
        ["merged", "282"],
        ["no", "fold"],
    ]


@pytest.mark.parametrize("number", ["{}", "{}.0"])
def test_classes_among_the_graph_attributes(tmp_path, number):
    classes = [[number.format(label)] for (label,) in TABLES["graph_labels"]]
    data = read(tmp_path / "other", without("graph_labels") | {"graph_attributes": classes})
    assert content(data) == content(read(tmp_path))
    assert "TOY_graph_attributes.txt as classes" in data.assumptions[0]


@pytest.mark.parametrize("separator", [",", ", "])
def test_whole_attributes_are_not_taken_for_decimal_commas(tmp_path, separator):
    tables = without("node_labels") | {"node_attributes": [[0, 10], [-3, 0]] * 78}
    assert (
        read(tmp_path, tables, separator=separator).graphs.x.tolist() == tables["node_attributes"]
    )


@pytest.mark.parametrize("folders", [("a/ONE", "b/TWO"), ("ONE", "x/y/TWO"), ("a/ONE", "b/ONE")])
def test_an_archive_with_two_sets(tmp_path, folders):
    for path in (tmp_path / "sets" / folder for folder in folders):
        write_tables(path.parent, TABLES, name=path.name)
    with pytest.raises(UserError, match=f"several data sets: {', '.join(folders)}"):
        read_dataset(Path(shutil.make_archive(tmp_path / "sets", "zip", tmp_path / "sets")), 0)


def changed(part, row, value):
    return TABLES | {part: [*TABLES[part][:row], value, *TABLES[part][row + 1 :]]}


def cut(part, rows):
    return TABLES | {part: TABLES[part][:rows]}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({}, "holds no TU data set"),
        *((without(part), f"has no TOY_{part}.txt") for part in ["A", "graph_labels"]),
        *((cut(part, 0), f"TOY_{part}.txt is empty") for part in ["A", "graph_indicator"]),
        (cut("A", -1), "TOY_A.txt is cut short: only in graph 30"),
        (cut("A", 10), "TOY_A.txt is cut short: no graph after number 2 of 30"),
        (changed("A", 281, [155]), r"TOY_A.txt, line 282 .*found 1; the file is cut short"),
        (cut("graph_labels", -1), "TOY_graph_labels.txt has 29 labels, but TOY_graph_indicator"),
        (cut("graph_indicator", -1), "156 rows, but TOY_graph_indicator.txt has 155"),
        (cut("node_labels", -1), "TOY_node_labels.txt has 155 rows"),
        (cut("node_attributes", 0), "TOY_node_attributes.txt has 0 rows"),
        (TABLES | {"edge_labels": [[1]]}, "TOY_edge_labels.txt has 1 rows"),
        (changed("A", 2, [0, 1]), "TOY_A.txt, line 3 .*node ids start at 1"),
        (changed("A", 2, [1, 157]), "TOY_A.txt, line 3 .*has only 156 nodes"),
        (changed("A", 2, [1, 99]), "TOY_A.txt, line 3 .*joins two different graphs"),
        (changed("A", 2, [1, 2, 3]), "TOY_A.txt, line 3 .*expected 2 values"),
        (changed("A", 2, [1, 1.5]), "TOY_A.txt, line 3 .*whole numbers"),
        (changed("A", 2, ["", 1]), "TOY_A.txt, line 3 .*only numbers"),
        (changed("A", 0, ["source", "target"]), "TOY_A.txt, line 1 .*no header"),
        (changed("graph_indicator", 0, [0]), "TOY_graph_indicator.txt, line 1 .*start at 1"),
        (changed("graph_indicator", 0, [10**15]), "counts 1,000,000,000,000,000 graphs"),
        (changed("graph_labels", 4, ["#N/A"]), "TOY_graph_labels.txt, line 5 .*only numbers"),
        (changed("graph_labels", 4, [0.5]), "TOY_graph_labels.txt, line 5 .*whole numbers"),
        (TABLES | {"graph_labels": [[1]] * 30}, "TOY_graph_labels.txt has one class"),
        *(
            (changed("node_attributes", 1, [value]), "TOY_node_attributes.txt, line 2 .*not finite")
            for value in ["nan", "inf", 1e39]
        ),
        *(
            (
                TABLES | {"node_attributes": [[first], [second]] * 78},
                "line . .*a point for decimals",
            )
            for first, second in [
                *((row, row) for row in ["1,5;2,5", "1,5", "1,5, 2,5", "1,5\t2,5", '"1,5"']),
                ("1,5,2,5", "1,05,2,5"),
                ("1,5,2,5", "1,5,2"),
                ("1", "2,5"),
            ]
        ),
        (TABLES | {"node_labels": [[0, 0], [0, 0, 7, 1]] * 78}, "line 2 .*change over time"),
        (TABLES | {"node_labels": [[0, 0, 3, 1], [0, 1, 7, 0]] * 78}, "line 1 .*change over time"),
        *(
            (without("graph_labels") | {"graph_attributes": rows}, "holds regression targets")
            for rows in [[[0.5], [1]] * 15, [[0, 1], [1, 0]] * 15, [[k] for k in range(30)]]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_name_the_file_and_the_cause(tmp_path, tables, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, tables)


def test_line_numbers_count_blank_lines(tmp_path):
    with pytest.raises(UserError, match="line 5 "):
        read(tmp_path, changed("A", 2, [0, 1]), end="\r\n\r\n")


@pytest.mark.parametrize("damage", ["name", "length of a comment"])
def test_an_archive_does_not_lose_an_optional_file(tmp_path, damage):
    with zipfile.ZipFile(path := tmp_path / "TOY.zip", "w") as archive:
        for file in sorted(write_tables(tmp_path / "TOY", TABLES).iterdir()):
            archive.write(file, file.name)
    content = bytearray(path.read_bytes())
    content[content.rindex(b"TOY_node_attributes") - (0 if damage == "name" else 13)] ^= 1
    path.write_bytes(content)
    assert "nor a sound zip archive" in refuse("tu", "--data", path)


def test_a_name_that_is_not_utf_8(tmp_path):
    data = write_tables(tmp_path / "data", TABLES, name=os.fsdecode(b"gr\xf6sse"))
    flags = ("--preset", "smoke", "--model", "nostruct", "--out", tmp_path / "run")
    assert command("tu", "--data", data, *flags)[1].startswith(r"No Struct on gr\udcf6sse")
    assert succeed("report", tmp_path)["runs"] == 1
    assert succeed("diagnose", data, "--out", tmp_path)["graphs"] == 30


def test_the_command_reads_its_data_once(tmp_path, monkeypatch):
    monkeypatch.delattr(_run, "read_dataset")
    flags = ("--data", write_tables(tmp_path, TABLES), "--out", tmp_path / "run", "--minutes", 0)
    assert succeed("tu", *flags)["graphs"] == 30


def test_files_that_cannot_be_read(tmp_path, monkeypatch):
    edges = write_tables(tmp_path, TABLES) / "TOY_A.txt"
    assert "neither a folder nor a sound zip" in refuse("tu", "--data", edges)
    assert "there is no folder" in refuse("tu", "--data", tmp_path / "absent")
    assert "--data is required" in refuse("tu")
    edges.write_text(edges.read_text(), encoding="utf-16")
    assert "TOY_A.txt is not UTF-8" in refuse("tu", "--data", tmp_path)
    monkeypatch.setattr(tu_files, "MAX_FILE_BYTES", 100)
    assert "the limit is 100" in refuse("tu", "--data", tmp_path)
    write_tables(tmp_path, TABLES, name="OTHER")
    assert "several data sets: OTHER, TOY" in refuse("tu", "--data", tmp_path)


@given(
    part=st.sampled_from(list(TABLES)),
    place=st.floats(0, 1),
    noise=st.binary(max_size=4),
    rest=st.booleans(),
)
def test_spoiled_bytes_are_read_or_refused(tmp_path, part, place, noise, rest):
    path = write_tables(tmp_path, TABLES) / f"TOY_{part}.txt"
    old = path.read_bytes()
    at = int(place * len(old))
    path.write_bytes(old[:at] + noise + old[at:] * rest)
    try:
        found = read_dataset(tmp_path, 0).summary()["nodes"]
    except UserError as error:
        found = path.name in str(error)
    assert found in (True, 156)


def fold_file(train=range(24), validation=(24, 25, 26), test=(27, 28, 29)):
    selection = [{"train": list(train), "validation": list(validation)}]
    return json.dumps([{"test": list(test), "model_selection": selection}])


def test_a_fold_file(tmp_path):
    (tmp_path / "toy_splits.json").write_text(fold_file())
    data = read(tmp_path)
    assert [part.tolist() for part in data.folds[0][1:]] == [[24, 25, 26], [27, 28, 29]]
    assert data.assumptions == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (fold_file()[:-9], "cut short"),
        ("{}", "a list of folds"),
        ('[{"test": [1]}]', "fold 0 must be"),
        (fold_file(test=[28, 29, 30]), "test lists 30, but graphs are 0 to 29"),
        (fold_file(test=[27, 28, "29"]), 'test lists "29"'),
        (fold_file(test=[0, 27, 28, 29]), "graph 0 is in train and again in test"),
        (fold_file(test=[27]), "28 of the set's 30"),
        (fold_file(validation=[]), "validation is empty"),
        (json.dumps(json.loads(fold_file()) * 2), "folds 0 and 1 both test graph 27"),
    ],
)
def test_bad_fold_files(tmp_path, text, message):
    (tmp_path / "TOY_splits.json").write_text(text)
    with pytest.raises(UserError, match=f"TOY_splits.json.*{message}"):
        read(tmp_path)


@given(labels=st.lists(st.integers(0, 3), min_size=3, max_size=200), seed=st.integers(0, 9))
def test_drawn_folds_are_stratified_partitions(labels, seed):
    every, labels = list(range(len(labels))), torch.tensor(labels)
    folds = draw_folds(torch.arange(len(labels)), labels, seed)
    assert sorted(torch.cat([fold.test for fold in folds]).tolist()) == every
    for fold in folds:
        assert sorted(torch.cat(fold).tolist()) == every
        assert min(map(len, fold)) > 0
        for part, share in ((fold.test, 0.1), (fold.validation, 0.09)):
            counts = labels[part].bincount(minlength=4)
            assert ((counts - share * labels.bincount(minlength=4)).abs() < 1.1).all()


@pytest.fixture
def collection(served):
    write_tables(served / "TOY", TABLES)
    shutil.make_archive(served / "TOY", "zip", served, "TOY")
    return served


def test_only_a_public_sets_name_is_sent(collection, monkeypatch):
    (collection / "TOY.zip").rename(collection / "Tox21_AhR_testing.zip")
    assert read_dataset(download.locate("Tox21_AhR_testing"), 0).name == "TOY"
    monkeypatch.delattr(download, "download")
    for name in ("tu", "compare"):
        assert "--download" in refuse(name, "--data", "our_patients")
    assert "Did you mean ENZYMES?" in refuse("tu", "--data", "enzyme")


def test_a_set_is_downloaded_once(collection):
    first = succeed("tu", "--data", "TOY", "--download", "--preset", "smoke", "--model", "nostruct")
    assert first["config"]["data"]["sha256"] == content(read_dataset(collection / "TOY", 0))
    (collection / "TOY.zip").unlink()
    archive = download.locate("TOY")
    archive.with_name("TOY_splits.json").write_text(fold_file())
    assert len(read_dataset(archive, 0).folds) == 1


@pytest.mark.parametrize("fault", ["404", "not a whole zip", "more than 100 bytes"])
def test_a_failed_download_says_what_to_fetch_and_where_to_put_it(collection, monkeypatch, fault):
    archive = collection / "TOY.zip"
    whole = archive.read_bytes()
    if fault == "404":
        archive.unlink()
    elif "zip" in fault:
        archive.write_bytes(whole[:500])
    else:
        monkeypatch.setattr(download, "MAX_FILE_BYTES", 100)
    error = refuse("tu", "--data", "TOY", "--download")
    assert fault in error
    assert "/TOY.zip and save it as" in error
    place = Path(error.split()[-1])
    assert not place.exists()
    place.write_bytes(whole)
    assert read_dataset(download.locate("TOY"), 0).name == "TOY"


@pytest.mark.parametrize(
    ("name", "sizes"), [("ENZYMES", [600, 19580, 21]), ("NCI1", [4110, 122747, 37])]
)
def test_the_real_sets_read_as_in_pyg(name, sizes):
    data = read_dataset(real_data(name), 0)
    assert [data.summary()[key] for key in ("graphs", "nodes", "features")] == sizes
    assert (len(data.folds), data.assumptions) == (10, [])
    # Of NCI1's, 117 repeat a training graph, and 9 only a validation graph.
    assert sum(data.repeats(fold).sum() for fold in range(10)) == {"NCI1": 126, "ENZYMES": 0}[name]
    theirs, slices, counts = read_tu_data(str(real_data(name)), name)
    assert data.graphs.x.equal(theirs.x.roll(-counts["num_node_attributes"], 1))
    assert data.graphs.labels.equal(theirs.y)
    shifts = slices["x"][:-1].repeat_interleave(slices["edge_index"].diff())
    assert data.graphs.edges.equal(theirs.edge_index + shifts)
