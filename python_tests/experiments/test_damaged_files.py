"""Whatever befalls a file, it is read rightly, or refused by name."""

import functools
import json
import operator
import shutil
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.qm9.files import load_molecules, read_molecules
from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext._data.varmisuse.store import Store, prepare
from oversquash_ext._tools.compare import command as compare
from oversquash_ext._tools.diagnose.source import read_source
from oversquash_ext.experiments import _report_command
from oversquash_ext.training._formats import read_checkpoint, write_checkpoint

from relational_support import (
    toy_molecules,
    toy_programs,
    write_molecules,
    write_programs,
    write_records,
)
from run_support import command, succeed, toy_tables, write_tables

ABSENT = object()
VALUES = [ABSENT, None, True, -1, 1, 2 * 10**9, 10**400, 0.5, 1e300, float("nan")]
VALUES += ["", "$\\x$", "\ud800", [], [None], [[]], {}, {"x": 1}]
NOISE = [b"", b"\0", b"\xff", b'"', b",", b"\n", b"-", b"e9", b"[", b"2000000000", b"9" * 5000]


@st.composite
def damaged(draw, content):
    """A flipped bit, a cut, or some bytes in place of others."""
    chance = draw(st.randoms(use_true_random=True))
    at = chance.randrange(len(content))
    flipped = bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :]
    replaced = chance.choice(NOISE) + content[at + chance.randrange(4) :]
    return content[:at] + chance.choice([flipped, flipped, flipped, replaced, b""])


def places_in(value, place=()):
    """Of every field, and of each list's last item."""
    if isinstance(value, list):
        value = dict(list(enumerate(value))[-1:])
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*place, key)
        yield from places_in(inner, (*place, key))


@st.composite
def edited(draw, content):
    """JSON with one value changed or removed."""
    record = json.loads(content)
    *outer, last = draw(st.sampled_from(list(places_in(record))))
    owner = functools.reduce(operator.getitem, outer, record)
    owner[last] = draw(st.sampled_from(VALUES))
    if owner[last] is ABSENT:
        del owner[last]
    return json.dumps(record).encode()


def samples_in(path):
    store = Store([path])
    return store.sizes.tolist(), store.read(torch.arange(len(store.sizes)))


def tu_archive(folder, method):
    data = write_tables(folder / "TOY", toy_tables(4, attributes=True))
    with zipfile.ZipFile(path := folder / "TOY.zip", "w", method) as archive:
        for file in sorted(data.iterdir()):
            archive.writestr(zipfile.ZipInfo(f"TOY/{file.name}"), file.read_bytes(), method)
    return path, lambda: read_dataset(path, 0).summary()["sha256"]


def gzipped_molecules(folder):
    path = write_records(folder / "valid.jsonl.gz", toy_molecules(3))
    return path, lambda: [part.tolist() for part in read_molecules(path)]


def cache_of_molecules(folder):
    load_molecules(path := write_records(folder / "valid.jsonl", toy_molecules(7)))
    return next(folder.glob("qm9/*.pt")), lambda: [part.tolist() for part in load_molecules(path)]


def cache_of_programs(folder):
    path = write_records(folder / "chunk.jsonl", toy_programs(30))
    return prepare(path), lambda: samples_in(path)


def checkpoint(folder):
    write_checkpoint(path := folder / "checkpoint.pt", {"model": torch.arange(200.0)})
    return path, lambda: read_checkpoint(path)["model"].tolist()


def read_or_refused(read, path):
    """None after an error that names the file, and is short enough to read."""
    try:
        return read()
    except UserError as error:
        message = str(error)
    assert str(path) in message
    assert len(message.replace(str(path), "")) < 400
    return None


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(tu_archive, method=zipfile.ZIP_DEFLATED),
        functools.partial(tu_archive, method=zipfile.ZIP_LZMA),
        gzipped_molecules,
        cache_of_molecules,
        cache_of_programs,
        checkpoint,
    ],
    ids=["zip", "zip with LZMA", "gzip", "QM9's cache", "VarMisuse's cache", "checkpoint"],
)
def test_a_binary_file_never_gives_other_values(tmp_path, monkeypatch, make):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path))
    path, read = make(tmp_path)
    right = read()

    @settings(max_examples=120)
    @given(damaged(path.read_bytes()))
    def check(content):
        path.write_bytes(content)
        np.testing.assert_equal(read_or_refused(read, path) or right, right)

    check()


@given(data=st.data(), spoil=st.sampled_from([damaged, edited]))
def test_a_molecule(tmp_path, data, spoil):
    content = data.draw(spoil(json.dumps(toy_molecules(3)[2]).encode()))
    (path := tmp_path / "valid.jsonl").write_bytes(content)
    if read_or_refused(lambda: read_source(path, None), path):
        record, molecules = json.loads(content), read_molecules(path)
        assert molecules.bonds.tolist() == record["graph"]
        assert molecules.x.equal(torch.tensor(record["node_features"], dtype=torch.float32))


@given(data=st.data(), spoil=st.sampled_from([damaged, edited]))
def test_a_program(tmp_path, data, spoil):
    content = data.draw(spoil(json.dumps(toy_programs(1)[0]).encode()))
    (path := tmp_path / "chunk.json").write_bytes(content)
    (_, samples) = read_or_refused(lambda: samples_in(path), path) or (None, [])
    for sample in samples:
        assert sample.scored[0] == json.loads(content)["SlotDummyNode"]
        assert {*sample.edges[:, :2].flat, *sample.scored} <= set(range(len(sample.labels)))


@given(data=st.data(), spoil=st.sampled_from([damaged, edited]))
def test_a_fold_file(tmp_path, data, spoil):
    folds = [{"test": [3], "model_selection": [{"train": [0, 2], "validation": [1]}]}]
    path = write_tables(tmp_path, toy_tables(4)) / "TOY_splits.json"
    path.write_bytes(data.draw(spoil(json.dumps(folds).encode())))
    if read := read_or_refused(lambda: read_dataset(tmp_path, 0), path):
        assert [part.tolist() for part in read.folds[0]] == [[0, 2], [1], [3]]


SMALL = "--preset smoke --layers 1 --width 2 --epochs 1 --data ."


@pytest.mark.parametrize(
    ("flags", "trial"),
    [
        ("tree --preset smoke --depth 1", None),
        ("tree --preset smoke --depth 1 --least-width 2", "dim-2"),
        (f"tu {SMALL} --folds 0 --stop loss", "fold-0/final-0"),
        (f"qm9 {SMALL}", None),
        (f"varmisuse {SMALL}", None),
        ("compare --layers 1 --width 4 --epochs 1 --seeds 1 --variants fa --data .", "seed-0/fa"),
    ],
    ids=["tree", "least width", "tu", "qm9", "varmisuse", "compare"],
)
def test_an_edited_run_is_resumed_and_reported_or_named(tmp_path, monkeypatch, flags, trial):
    monkeypatch.chdir(write_programs(write_molecules(write_tables(tmp_path, toy_tables()))))
    for module in (compare, _report_command):
        monkeypatch.setattr(module, "as_png", lambda figure: b"")  # It takes most of the time.
    whole, run = tmp_path / "whole", tmp_path / "run"
    succeed(*flags.split(), "--out", whole)
    names = ["run.json", "result.json", *[f"{trial}/result.json"] * bool(trial)]

    @settings(max_examples=25)
    @given(name=st.sampled_from(names), data=st.data())
    def check(name, data):
        shutil.copytree(whole, run, dirs_exist_ok=True)
        (run / name).write_bytes(data.draw(edited((whole / name).read_bytes())))
        if "/" in name:
            (run / "result.json").unlink()
        for arguments in (["report", run], [*flags.split(), "--out", run, "--quiet"]):
            status, out, err = command(*arguments)
            assert out.encode() if status == 0 else str(run) in err

    check()
