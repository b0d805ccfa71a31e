import math

import pytest
import torch

from oversquash_ext._data.qm9.files import read_molecules
from oversquash_ext._data.qm9.molecules import TARGETS
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments.qm9._config import preset
from oversquash_ext.experiments.qm9._model import QM9Model
from oversquash_ext.experiments.qm9._published import ERRORS
from oversquash_ext.training._formats import read_checkpoint

from plain_relational import plain_qm9
from relational_support import toy_molecules, write_molecules, write_records
from run_support import assert_same_training, command, log_of, refuse, succeed
from support import complete_edges

# What each layer runs on: bonds, or all pairs.
LAYERS = {
    "base": "bbbb",
    "double-width": "bbbb",
    "ten-layers": "b" * 10,
    "fa": "bbbA",
    "all-fa": "AAAA",
    "two-fa": "bbbAA",
    "penultimate-fa": "bbAb",
}


def plain_inputs(records):
    x, batch, bonds = [], [], [[] for _ in range(5)]
    for number, record in enumerate(records):
        for u, kind, v in record["graph"]:
            bonds[kind] += [(len(x) + u, len(x) + v), (len(x) + v, len(x) + u)]
        x += record["node_features"]
        batch += [number] * len(record["node_features"])
    bonds[0] = [(atom, atom) for atom in range(len(x))]
    return torch.tensor(x), [torch.tensor(own).T for own in bonds], torch.tensor(batch)


def batch_of(tmp_path, records):
    return read_molecules(write_records(tmp_path / "f.jsonl", records)).as_batch()


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, "fa") for name in NAMES),
        *(("rgcn", variant) for variant in LAYERS if variant != "fa"),
    ],
)
def test_the_model_against_its_equations(tmp_path, name, variant):
    records = toy_molecules(9)
    config = preset("paper", name, variant, ("mu", "U0"), width=16, layers=4)
    model, batch = QM9Model(config).double(), batch_of(tmp_path, records)
    x, bonds, graph_of = plain_inputs(records)
    graphs = [bonds if kind == "b" else [complete_edges(graph_of)] for kind in LAYERS[variant]]
    results = []
    for run in (
        lambda: model(batch._replace(x=batch.x.double())),
        lambda: plain_qm9(model, x.double(), graphs, graph_of, divides="A" in LAYERS[variant]),
    ):
        torch.manual_seed(1)  # For dropout.
        out = run()
        results.append((out, torch.autograd.grad(out.square().sum(), list(model.parameters()))))
    torch.testing.assert_close(*results)
    assert model.values[0].in_features == (32 if variant == "double-width" else 16)


@pytest.mark.parametrize("share", [25, 50, 75])
def test_a_share_of_the_pairs_is_redrawn_in_training_alone(tmp_path, share):
    model = QM9Model(preset("smoke", "rgcn", f"fa-{share}", ("U0",), layers=2))
    batch = batch_of(tmp_path, toy_molecules(140))
    assert model._pairs(batch).num_edges / (20 * 140) == pytest.approx(share / 100, abs=0.04)
    assert not torch.equal(model(batch), model(batch))
    assert torch.equal(model.eval()(batch), model(batch))


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("rgin", -39.54),
        ("rgat", -44.58),
        ("ggnn", -47.42),
        ("mlp0", -40.33),
        ("rgcn", -43.40),
        ("film", -39.53),
    ],
)
def test_the_published_cells_give_the_published_change(model, change):
    def error(variant, target):
        return float(ERRORS[model, variant, target].split("±")[0])

    ratios = [error("fa", target) / error("base", target) - 1 for target in TARGETS]
    assert 100 * sum(ratios) / 13 == pytest.approx(change, abs=0.006)


def test_the_paper_preset_divides_and_shrinks_batches_with_fa_alone(tmp_path):
    flags = ("qm9", "--data", write_molecules(tmp_path / "data"), "--preset", "paper")
    cases = {
        (): (False, 50_000, 0),
        ("--fa",): (True, 30_000, 0),
        ("--fa", "--no-divide-by-size"): (False, 30_000, 1),
        ("--fa", "--batch-nodes", 50_000): (True, 50_000, 1),
    }
    for number, (more, (divides, nodes, departures)) in enumerate(cases.items()):
        report = succeed(*flags, *more, "--minutes", 0, "--out", tmp_path / str(number))
        assert (report["config"]["divide_by_size"], report["config"]["batch_nodes"]) == (
            divides,
            nodes,
        )
        assert len(report["departures"]) == 1 + departures  # The data are one.


def test_it_learns_and_tests_the_best_epoch_in_units_of_chemical_accuracy(tmp_path, device):
    data = write_molecules(tmp_path / "data", train=200)
    changes = {"layers": 1, "epochs": 200, "patience": 2, "max_train": 200, "batch_nodes": 100}
    changes |= {"learning_rate": 0.01}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in changes.items()]
    flags += ["--target", "u0", "Mu", "--device", device, "--out", tmp_path / "run"]
    report = succeed("qm9", "--data", data, "--preset", "smoke", *flags)
    losses = [row["validation_loss"] for row in log_of(tmp_path / "run")]
    assert report["best_epoch"] == 1 + losses.index(min(losses)) == len(losses) - 2
    assert min(losses) < losses[0] / 4

    model = QM9Model(preset("smoke", "rgcn", "base", ("mu", "U0"), **changes)).eval()
    model.load_state_dict(read_checkpoint(tmp_path / "run/checkpoint.pt")["memory"]["best_model"])
    batch = read_molecules(data / "test.jsonl.gz").as_batch()
    mu, u0 = (model(batch) - batch.targets[:, [0, 7]]).abs().mean(0).tolist()
    expected = {"mu": mu / 0.066513725, "U0": u0 / 0.004165489}
    assert report["test_errors"] == pytest.approx(expected, rel=1e-3)
    assert report["test_error"] == pytest.approx(sum(expected.values()) / 2, rel=1e-3)


def test_a_cosine_run_anneals_across_epochs_and_resumes(tmp_path):
    plain = ("qm9", "--data", write_molecules(tmp_path / "data"), "--preset", "smoke")
    plain += ("--epochs", 4, "--batch-nodes", 1, "--max-train", 5, "--learning-rate", 0.01)
    flags = (*plain, "--schedule", "cosine")
    whole = succeed(*flags, "--out", tmp_path / "whole")
    assert "schedule cosine (paper: constant)" in whole["departures"]
    # A step has one molecule, and the log has the rate of each epoch's last step.
    expected = [0.005 * (1 + math.cos(math.pi * step / 20)) for step in (4, 9, 14, 19)]
    assert [row["learning_rate"] for row in log_of(tmp_path / "whole")] == pytest.approx(expected)

    assert succeed(*flags, "--out", tmp_path / "parts", "--minutes", 0)["steps_into_period"] == 1
    succeed(*flags, "--out", tmp_path / "parts")
    assert_same_training(tmp_path / "parts", tmp_path / "whole")
    assert "schedule" in refuse(*plain, "--out", tmp_path / "whole")
    assert "schedule" not in succeed(*plain, "--out", tmp_path / "constant")["config"]


def test_the_smoke_preset_on_all_targets_in_mixed_precision(tmp_path):
    flags = ("--data", write_molecules(tmp_path / "data"), "--model", "ggnn", "--target", "all")
    flags += ("--precision", "bfloat16", "--fa", "--out", tmp_path / "run")
    status, out, err = command("qm9", "--preset", "smoke", *flags)
    assert status == 0, err
    assert all(target in out for target in TARGETS)
    assert "13 targets together" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fa --ablation double-width", "has no FA"),
        ("--no-fa --ablation two-fa", "leave out --no-fa"),
        ("--ablation ten-layers --layers 3", "leave out --layers"),
        ("--ablation penultimate-fa --layers 1", "layers must be at least 2"),
        ("--model rgat --width 12", "multiple of R-GAT's 8 heads"),
        ("--batch-nodes 100000000", "lower --batch-nodes"),
        ("--max-train 0", "max_train must be"),
        ("--dropout nan", "dropout must be"),
    ],
)
def test_flags_that_make_no_sense(tmp_path, flags, message):
    assert message in refuse("qm9", "--data", tmp_path, *flags.split())
