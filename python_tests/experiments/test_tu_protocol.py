import itertools
import json
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext.experiments.tu import _command, _task
from oversquash_ext.experiments.tu._config import MODELS, paper_grid, preset_grid
from oversquash_ext.experiments.tu._models import build_model

from run_support import (
    command,
    log_of,
    refuse,
    succeed,
    toy_tables,
    without_worker_processes,
    write_tables,
)
from support import real_data


@pytest.fixture
def tu(tmp_path):
    data = write_tables(tmp_path / "data", toy_tables(60))
    return "tu", "--data", data, "--preset", "smoke", "--out", tmp_path / "run"


def test_the_grids_have_the_published_sizes():
    sizes = {model: len(set(paper_grid(model, has_attributes=True))) for model in MODELS}
    assert sizes == {"gin": 128, "sage": 72, "dgcnn": 48, "diffpool": 6, "nostruct": 72}
    assert len(paper_grid("nostruct", has_attributes=False)) == 108
    assert len(preset_grid("paper", "gin", True, batch_size=64, stop="loss")) == 32


@pytest.mark.parametrize(
    ("model", "has_attributes", "axes"),
    [
        ("gin", False, "batch_size width train_eps pooling dropout stop"),
        ("sage", False, "learning_rate stop width layers aggregation"),
        ("dgcnn", False, "quantile learning_rate stop width layers"),
        ("diffpool", False, "learning_rate stop"),
        ("nostruct", False, "batch_size width learning_rate weight_decay stop"),
        ("nostruct", True, "width learning_rate weight_decay stop"),
    ],
)
def test_the_axes_come_as_in_the_authors_files(model, has_attributes, axes):
    grid = [point.record() for point in paper_grid(model, has_attributes)]
    first_changes = [[p[name] == grid[0][name] for p in grid].index(False) for name in axes.split()]
    assert first_changes == sorted(first_changes, reverse=True)


def alone(figures, patience):
    """The best epoch and the last of a run that follows one figure."""
    best = 0
    for epoch, figure in enumerate(figures):
        best = epoch if figure >= figures[best] else best
        if epoch - best == patience:
            return best + 1, epoch + 1
    return best + 1, len(figures)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 2), min_size=1, max_size=20), st.integers(1, 4))
def test_one_training_ends_each_rule_as_its_own_would(epochs, patience):
    task = object.__new__(_task.BothStopsTask)
    task.patience, task.memory = patience, {"accuracy": None, "loss": None}
    for period, (accuracy, gain) in enumerate(epochs, 1):
        row = {"period": period, "validation_accuracy": accuracy, "validation_loss": -gain}
        if task.review(row):
            break
    bests, lasts = zip(*(alone(own, patience) for own in zip(*epochs, strict=True)), strict=True)
    assert tuple(own["best_epoch"] for own in task.outcome({}).values()) == bests
    assert period == max(lasts)


def test_a_rule_that_has_ended_outlives_a_later_blow_up(tu, monkeypatch):
    figures = {1: (0.9, 3.0), 2: (0.1, 2.0), 3: (0.1, 1.0), 4: (0.1, float("nan"))}

    def evaluate(task):
        task.epoch = getattr(task, "epoch", 0) + 1
        return dict(
            zip(("validation_accuracy", "validation_loss"), figures[task.epoch], strict=True)
        )

    monkeypatch.setattr(_task.BothStopsTask, "evaluate", evaluate)
    (fold,) = succeed(*tu, "--folds", 0, "--epochs", 4, "--patience", 2)["folds"]
    assert (fold["validation_accuracies"], fold["chosen"]) == ([0.9, None], 0)


def test_a_stored_run_keeps_a_training_for_each_point(tmp_path):
    stored = Path(__file__).parents[1] / "training/stored/version-1/tu"
    flags = ("--preset", "smoke", "--layers", 1, "--folds", 0, "--pooling", "sum")
    data, run = write_tables(tmp_path / "data", toy_tables()), tmp_path / "run"
    succeed("tu", "--data", data, *flags, "--out", shutil.copytree(stored, run))
    assert log_of(run / "fold-0/point-1") != log_of(run / "fold-0/point-0")


def test_a_stored_sweep_keeps_the_order_of_its_grid(tmp_path, monkeypatch):
    flags = ("sweep", "tu", "--data", write_tables(tmp_path / "data", toy_tables()), "--epochs", 1)
    flags += ("--model", "sage", "--preset", "paper", "--out", tmp_path / "runs", "--minutes", 0)

    def stop_last(*arguments, **fixed):
        grid = preset_grid(*arguments, **fixed)
        return tuple(sorted(grid, key=lambda point: grid.index(replace(point, stop="accuracy"))))

    with without_worker_processes(), monkeypatch.context() as patch:
        patch.setattr(_command, "preset_grid", stop_last)
        (first,) = succeed(*flags, "--folds", 0)["runs"]
    with without_worker_processes():
        old, new = succeed(*flags, "--grid", "folds=0,1")["runs"]
    assert (old["name"], old["status"], new["status"]) == (first["name"], "skipped", "done")
    assert len(succeed("report", tmp_path / "runs")["tables"]["table-2"]) == 1


def test_dead_runs_are_counted_and_the_variant_has_none(tmp_path, monkeypatch):
    tables = toy_tables(100)
    tables["node_labels"] = [tables["graph_labels"][n - 1] for (n,) in tables["graph_indicator"]]
    flags = ("tu", "--data", write_tables(tmp_path / "data", tables), "--model", "nostruct")
    flags += ("--folds", 0, "--epochs", 8, "--learning-rate", 0.05, "--split-copies")

    def with_negative_logits(*arguments):
        (model := build_model(*arguments)).head[2].bias.data -= 100
        return model

    monkeypatch.setattr(_task, "build_model", with_negative_logits)
    assert "1 of 1. They count in the mean. The ReLU" in command(*flags, "--out", tmp_path / "a")[1]
    alive = succeed(*flags, "--no-logit-relu", "--out", tmp_path / "b")
    assert (alive["dead_runs"], alive["test_accuracy"]) == (0, 1)
    rows = succeed("report", tmp_path)["tables"]["table-2"]
    assert {row["label"]: row["dead_runs"] for row in rows} == {
        "No Struct": 1,
        "No Struct without the last ReLU": 0,
    }


def test_a_report_averages_seeds_on_the_same_folds(tmp_path):
    data = write_tables(tmp_path / "data", toy_tables())
    parts = [list(range(start, start + 10)) for start in (0, 10, 20)]
    folds = [
        {"test": parts[n], "model_selection": [{"train": parts[n - 1], "validation": parts[n - 2]}]}
        for n in range(3)
    ]
    (data / "TOY_splits.json").write_text(json.dumps(folds))
    flags, scores = ("tu", "--data", data, "--model", "sage", "--epochs", 1), []
    for fa, seed in itertools.product(("--no-fa", "--fa"), (0, 1)):
        report = succeed(*flags, fa, "--seed", seed, "--out", tmp_path / f"{fa}{seed}")
        scores.append([fold["test_accuracy"] for fold in report["folds"]])
    succeed(*flags, "--seed", 2, "--folds", 0, "--out", tmp_path / "partial")
    tables, (base, fa) = (
        succeed("report", tmp_path)["tables"],
        np.reshape(scores, (2, 2, 3)).mean(1),
    )
    joined = [row for row in tables["table-2"] if row["seed"] == "0 1"]
    assert [row["test_accuracy_std"] for row in joined] == pytest.approx([base.std(), fa.std()])
    assert [row["seed"] for row in tables["table-2-paired"]] == [0, 1, "0 1"]
    assert tables["table-2-paired"][2]["difference"] == pytest.approx((fa - base).mean())
    listed = [row["test_accuracy"] for row in tables["table-2-folds"] if row["seed"] < 2]
    assert listed == list(itertools.chain(*scores))


@pytest.mark.parametrize(
    ("model", "fa"),
    [(m, fa) for m in MODELS for fa in ("--no-fa", "--fa")[: 1 + (m != "nostruct")]],
)
def test_each_model_follows_the_protocol(tu, tmp_path, device, model, fa):
    report = succeed(*tu, "--model", model.upper(), fa, "--epochs", 3, "--device", device)
    accuracies = [fold["test_accuracy"] for fold in report["folds"]]
    assert report["test_accuracy"] == pytest.approx(statistics.mean(accuracies))
    assert report["test_accuracy_std"] == pytest.approx(abs(accuracies[0] - accuracies[1]) / 2)
    for fold in report["folds"]:
        folder = tmp_path / "run" / f"fold-{fold['fold']}"
        log = log_of(folder / "point-0")
        scores = [
            max(row["validation_accuracy"] for row in log),
            min(reversed(log), key=lambda row: row["validation_loss"])["validation_accuracy"],
        ]
        assert not (folder / "point-1").exists()
        assert fold["validation_accuracies"] == scores
        assert fold["chosen"] == (scores[1] >= scores[0])
        assert fold["test_accuracy"] == statistics.fmean(r["test_accuracy"] for r in fold["runs"])
        assert log_of(folder / "final-0") != log_of(folder / "final-1")


def test_the_test_graphs_decide_nothing_but_the_score(tmp_path):
    tables, reports = toy_tables(), []
    selection = [{"train": list(range(18)), "validation": list(range(18, 25))}]
    for name in ("true", "flipped"):
        data = write_tables(tmp_path / name, tables)
        folds = [{"test": list(range(25, 30)), "model_selection": selection}]
        (data / "TOY_splits.json").write_text(json.dumps(folds))
        reports.append(succeed("tu", "--data", data, "--preset", "smoke", "--out", data / "run"))
        tables["graph_labels"][25:] = [[-label] for (label,) in tables["graph_labels"][25:]]
    for trial in ("point-0", "final-0", "final-1"):
        logs = [log_of(tmp_path / name / "run/fold-0" / trial) for name in ("true", "flipped")]
        assert logs[0] == logs[1]
    assert sum(report["test_accuracy"] for report in reports) == pytest.approx(1)


def test_the_best_epoch_is_tested_and_patience_counts_from_it(tu, tmp_path):
    flags = ("--folds", 0, "--stop", "loss", "--learning-rate", 0.3, "--patience", 3)
    runs = succeed(*tu, *flags, "--epochs", 99, "--final-runs", 1)["folds"][0]["runs"]
    assert runs[0]["epochs"] == runs[0]["best_epoch"] + 3
    shorter = ("--epochs", runs[0]["best_epoch"], "--final-runs", 1, "--out", tmp_path / "short")
    assert succeed(*tu, *flags, *shorter)["test_accuracy"] == runs[0]["test_accuracy"]


def test_gin_learns_structure_and_halves_its_rate(tu, tmp_path):
    flags = ("--epochs", 51, "--folds", 0, "--final-runs", 1, "--stop", "loss", "--layers", 2)
    assert succeed(*tu, *flags, "--width", 16, "--pooling", "sum")["test_accuracy"] == 1
    rates = [row["learning_rate"] for row in log_of(tmp_path / "run/fold-0/final-0")]
    assert rates == [0.01] * 50 + [0.005]


def test_a_budget_gives_no_figure_until_a_fold_is_finished(tu):
    status, out, _ = command(*tu, "--minutes", 0)
    assert status == 0
    assert "No fold is finished.\nCut short" in out
    assert "over 2 of 10 folds" in command(*tu)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model nostruct --fa", "no graph layer"),
        ("--model sage --dropout 0.1", "--dropout does not apply to sage"),
        ("--no-logit-relu", "--logit-relu does not apply to gin"),
        ("--folds 10", "folds are 0 to 9"),
        ("--epochs 0", "epochs must be"),
        ("--final-runs 0", "final_runs must be"),
    ],
)
def test_bad_options_leave_no_run_behind(tu, tmp_path, flags, message):
    assert message in refuse(*tu, *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_namesake_of_a_published_set_is_marked(tmp_path):
    data = write_tables(tmp_path / "data", toy_tables(), name="ENZYMES")
    flags = ("--preset", "paper", "--minutes", 0, "--out", tmp_path / "run")
    departures = succeed("tu", "--data", data, *flags)["departures"]
    assert [text.split()[0] for text in departures] == ["data", "drawn"]


def test_real_enzymes(tmp_path):
    flags = ("tu", "--data", real_data("ENZYMES"), "--model", "nostruct", "--folds", 0)
    report = succeed(*flags, "--out", tmp_path / "quick", "--batch-size", 32)
    assert (report["graphs"], report["nodes"]) == (600, 19580)
    assert report["test_accuracy"] > 0.25  # Chance is a sixth.
    assert (
        succeed(*flags, "--preset", "paper", "--minutes", 0, "--out", tmp_path)["departures"] == []
    )
    assert list(map(len, read_dataset(real_data("ENZYMES"), 0).folds[0])) == [486, 54, 60]
