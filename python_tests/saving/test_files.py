"""What `save` writes, and which files `load` opens."""

import argparse
import errno
import io
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox

from pyg_support import Chain, problem
from support import assert_equal, complete_edges

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def model():
    return ox.fully_adjacent(Chain().double(), edge_weight=0.5)


def assert_loads(model, source):
    x, edges, batch = problem()
    fresh = ox.load(Chain().double(), source)
    assert_equal(fresh(x, edges, batch=batch), model(x, edges, batch=batch))


def test_a_training_checkpoint_holds_plain_values_and_the_plain_keys(model, tmp_path):
    optimizer = torch.optim.Adam(model.parameters())
    ox.save(model, path := str(tmp_path / "last.pt"), optimizer=optimizer.state_dict(), epoch=3)
    stored = torch.load(path, weights_only=True)
    assert (stored["epoch"], stored["optimizer"]) == (3, optimizer.state_dict())
    assert list(stored["state_dict"]) == list(Chain().state_dict())
    for source in (path, Path(path), stored, stored["state_dict"]):
        assert_loads(model, source)


def test_a_state_dict_within_another_checkpoint(model, tmp_path):
    torch.save({"epoch": 1, "state_dict": model.state_dict()}, path := tmp_path / "last.ckpt")
    assert_loads(model, path)
    torch.save({"epoch": 1, "net": model.state_dict()}, path)
    assert_loads(model, torch.load(path)["net"])
    with pytest.raises(ValueError, match=r"Pass torch.load\(...\)\['net'\]"):
        ox.load(Chain(), path)


def test_load_state_dict_still_moves_the_weights_alone(model):
    (plain := Chain().double()).load_state_dict(model.state_dict())
    assert ox.explain(plain) == "No layer of this model is changed."
    model.load_state_dict(Chain().state_dict())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"best": np.float64(1)}, "plain values, and got numpy"),
        ({"flags": argparse.Namespace()}, "got argparse.Namespace"),
        ({"schedule": lambda step: 1}, "plain values, and got more .*lambda"),
        ({"version": 3}, "its own 'version'"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(model, tmp_path, extra, message):
    with pytest.raises(ValueError, match=message):
        ox.save(model, tmp_path / "model.pt", **extra)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_earlier_file(model, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    ox.save(model, path := tmp_path / "model.pt")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.pt"):
        ox.save(Chain(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert_loads(model, path)


def test_a_link_is_followed_and_checksums_are_written_whatever_torch_is_told(model, tmp_path):
    (link := tmp_path / "latest.pt").symlink_to("model.pt")
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        ox.save(model, link)
        assert not torch.serialization.get_crc32_options()
    assert_loads(model, tmp_path / "model.pt")


def test_wrong_arguments(model, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.model\.pt"):
        ox.save(model, tmp_path / "absent" / "model.pt")
    with pytest.raises(FileNotFoundError):
        ox.load(model, tmp_path / "model.pt")
    with pytest.raises(TypeError, match="model must be a torch"):
        ox.save(model.state_dict(), tmp_path / "model.pt")
    with pytest.raises(TypeError, match="a path or an open binary file"):
        ox.load(model, None)


def test_no_damage_goes_unseen(model):
    ox.save(model, file := io.BytesIO())
    content, draw, refusals = file.getvalue(), random.Random(0), []
    for place in draw.sample(range(len(content)), 60):
        flipped = bytearray(content)
        flipped[place] ^= 1 << draw.randrange(8)
        for damaged in (content[:place], flipped):
            try:
                assert_loads(model, io.BytesIO(damaged))  # Padding may change.
            except ValueError as error:
                refusals.append(str(error))
    assert len(refusals) > 80
    assert all("it is damaged" in own for own in refusals)


def with_change(stored, **options):
    stored["changes"]["fully_adjacent"][""].update(options)
    return stored


def with_newer_notes(stored):
    stored["state_dict"]._metadata[""]["oversquash_ext"]["version"] = 2
    return stored["state_dict"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda stored: stored | {"version": 2}, "version 2.*Upgrade"),
        (with_newer_notes, "version 2.*Upgrade"),
        (lambda stored: stored | {"changes": None}, "changes is not valid"),
        (lambda stored: stored | {"state_dict": 3}, "holds no state_dict"),
        (lambda stored: with_change(stored, self_pairs="no"), "self_pairs is not valid"),
        (lambda stored: with_change(stored, edge_weight=-1), "edge_weight must be positive"),
        (lambda stored: with_change(stored, edge_attr="absent"), "do not fit.*absent"),
        (lambda stored: stored | {"flags": argparse.Namespace()}, "pickled code .argparse"),
        (lambda stored: dict(stored["state_dict"]), "does not say how .* changed"),
        (lambda stored: Chain().state_dict(), "does not say how .* changed"),
        (lambda stored: {"epoch": 1}, "not written by oversquash_ext.save"),
        (lambda stored: torch.ones(3), "holds a Tensor"),
    ],
    ids=range(12),
)
def test_a_foreign_or_newer_file(model, tmp_path, spoil, message):
    ox.save(model, path := tmp_path / "model.pt")
    torch.save(spoil(torch.load(path)), path)
    with pytest.raises(ValueError, match=rf"Cannot load .*model\.pt: .*{message}"):
        ox.load(Chain(), path)


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Chain(pyg.GraphConv(5, 5), order=[0, 0])
        self.last = ox.nn.FullyAdjacent(pyg.GATConv(5, 2, edge_dim=2), edge_attr=[1, -2])

    def forward(self, x, edge_index, batch):
        return self.last(self.encoder(x, edge_index, batch=batch), batch)


@pytest.mark.parametrize("name", ["model.pt", "state_dict.pt"])
def test_files_of_format_version_1(name):
    """A release wrote `stored`. Never write it anew: add a folder for each later version."""
    model = ox.load(Sample().double(), STORED / "version-1" / name)
    weights = torch.load(STORED / "version-1/model.pt")["state_dict"]
    plain = nn.Module()
    plain.encoder, plain.last = Chain(pyg.GraphConv(5, 5)), pyg.GATConv(5, 2, edge_dim=2)
    plain.double().load_state_dict(weights)
    (x, edges, batch), conv = problem(), plain.encoder.convs[0]
    others, pairs = complete_edges(batch, self_pairs=False), complete_edges(batch)
    hidden = conv(conv(x, edges).tanh(), others, x.new_full(others[0].shape, 0.25)).tanh()
    expected = plain.last(hidden, pairs, x.new_tensor([1, -2]).expand(pairs.size(1), 2))
    torch.testing.assert_close(model(x, edges, batch), expected)
