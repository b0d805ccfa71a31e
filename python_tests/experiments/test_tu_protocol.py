import json
import statistics

import pytest

from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext.experiments.tu._config import MODELS, paper_grid, preset_grid

from run_support import command, log_of, refuse, succeed, toy_tables, write_tables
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
        by_accuracy, by_loss = (log_of(folder / f"point-{number}") for number in (0, 1))
        scores = [
            max(row["validation_accuracy"] for row in by_accuracy),
            min(reversed(by_loss), key=lambda row: row["validation_loss"])["validation_accuracy"],
        ]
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
    for trial in ("point-0", "point-1", "final-0", "final-1"):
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
