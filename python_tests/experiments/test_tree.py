"""The data, the presets and the schedule, against the paper."""

import math

import pytest
import torch

from oversquash_ext.experiments.tree._config import TYPES, preset
from oversquash_ext.experiments.tree._data import generate
from oversquash_ext.experiments.tree._task import TreeTask
from oversquash_ext.training._stepper import Stepper

from plain_tree import PlainTree
from run_support import assert_same_training, command, refuse, succeed

CPU = torch.device("cpu")


@pytest.mark.parametrize(("depth", "size"), list(enumerate([96, 8000, 16000, *[32000] * 4], 2)))
def test_the_data_have_the_papers_sizes_and_a_stratified_split(depth, size):
    data = generate(preset("paper", "gcn", depth), CPU)
    assert torch.cat([data.train, data.test]).sort().values.tolist() == list(range(size))
    assert (data.values.sort().values == torch.arange(1, 2**depth + 1)).all()
    assert len(data.values.unique(dim=0)) == len(data.values)
    assert len(data.train) == math.floor(0.8 * size)
    assert len(set(data.labels(data.train).bincount()[1:].tolist())) == 1


def test_the_paper_preset_has_the_authors_batches_and_rounds():
    def column(type, depth):
        config = preset("paper", type, depth)
        return config.batch_size, config.accum_grad, config.eval_every, config.num_layers

    assert [column("gcn", depth) for depth in (2, 3, 4, 6, 7, 8)] == [
        (64, 1, 1000, 3),
        (64, 1, 100, 4),
        (1024, 1, 100, 5),
        (1024, 1, 100, 7),
        (2048, 1, 100, 8),
        (1024, 2, 100, 9),
    ]
    assert [column("ggnn", depth)[:2] for depth in (7, 8)] == [(1024, 2), (512, 4)]
    assert preset("paper", "gat", 5, seed=1).departures() == []
    assert preset("paper", "gat", 5, dim=8).departures() == ["dim 8 (paper: 32)"]


@pytest.mark.parametrize("name", ["paper", "quick", "smoke"])
def test_every_preset_is_valid_at_every_depth(name):
    for type in TYPES:
        for depth in range(1, 13):
            assert bool(preset(name, type, depth).departures()) == (name != "paper")


def review(accuracies, **changes):
    """Each round's reason to stop and learning rate, and the outcome."""
    task, reasons, rates = TreeTask(preset("paper", "gcn", 2, **changes), CPU), [], []
    for period, accuracy in enumerate(accuracies, 1):
        row = {"period": period, "train_accuracy": accuracy, "test_accuracy": 1 - accuracy}
        reasons.append(task.review(row))
        rates.append(task.optimizer.param_groups[0]["lr"])
    return reasons, rates, task.outcome({})


def test_the_stopping_rule():
    reasons, rates, outcome = review([0.5] + [0.50009] * 20)
    assert reasons == [None] * 20 + ["no gain"]
    assert rates == [1e-3] * 11 + [5e-4] * 10
    assert (outcome["train_accuracy"], outcome["best_epoch"], outcome["epochs"]) == (
        0.5,
        1000,
        21000,
    )
    assert review([0.9, 1.0])[0] == [None, "perfect fit"]
    assert review([0.99995, 1.0])[0] == [None, None]
    assert review([0.2, 0.9], stop="test")[2]["train_accuracy"] == 0.2


def test_the_cosine_schedule_is_torchs():
    config = preset("smoke", "gcn", 2, schedule="cosine", batch_size=16, max_epochs=5)
    task = TreeTask(config, CPU)
    stepper, other = Stepper(task, CPU), torch.optim.SGD([torch.zeros(1)], config.learning_rate)
    steps = [step for period in range(3) for step in task.steps(period, torch.Generator())]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(other, len(steps))
    for step in steps:
        stepper.step(step)
        assert task.optimizer.param_groups[0]["lr"] == pytest.approx(schedule.get_last_lr()[0])
        other.step()
        schedule.step()
    assert review([0.5] * 15, schedule="cosine")[1] == [1e-3] * 15  # No plateau halves it.


def test_a_cosine_run_resumes_and_has_a_folder_of_its_own(tmp_path):
    flags = ("tree", "--preset", "smoke", "--depth", 2, "--batch-size", 16)
    flags += ("--shuffle", "permutations", "--schedule", "cosine")
    whole = succeed(*flags, "--out", tmp_path / "whole")
    assert "schedule cosine (paper: plateau)" in whole["departures"]
    assert "shuffle permutations (paper: examples)" in whole["departures"]
    assert succeed(*flags, "--out", tmp_path / "parts", "--minutes", 0)["steps_into_period"] == 1
    succeed(*flags, "--out", tmp_path / "parts")
    assert_same_training(tmp_path / "parts", tmp_path / "whole")
    assert "schedule" in refuse(*flags[:-2], "--out", tmp_path / "whole")


def test_shuffled_permutations_keep_their_examples_together():
    config = preset("smoke", "gcn", 3, shuffle="permutations", eval_every=1, batch_size=1000)
    task, orders = TreeTask(config, CPU), []
    for seed in (0, 1):
        ((examples,),) = task.steps(0, torch.Generator().manual_seed(seed))
        orders.append((examples // config.leaves).unique_consecutive().tolist())
        assert sorted(orders[-1]) == list(range(config.permutations))
    assert orders[0] != orders[1]


@pytest.mark.parametrize("shuffle", ["examples", "permutations"])
def test_a_round_holds_each_example_once_for_each_epoch(shuffle):
    config = preset("smoke", "gin", 3, max_epochs=5, batch_size=10, accum_grad=3, shuffle=shuffle)
    task = TreeTask(config, CPU)
    for period, epochs in [(0, 2), (2, 1)]:
        steps = task.steps(period, torch.Generator())
        assert list(map(len, steps[0])) == [10, 10, 10]
        seen = torch.cat([batch for step in steps for batch in step])
        assert seen.sort().values.equal(task.data.train.repeat(epochs).sort().values)


@pytest.mark.parametrize("type", TYPES)
def test_steps_follow_the_authors_loop(type):
    task = TreeTask(preset("smoke", type, 3, dim=8, batch_size=16, accum_grad=2), CPU)
    plain, stepper = PlainTree(task.model.double()), Stepper(task, CPU)
    optimizer = torch.optim.Adam(plain.parameters(), 1e-3)
    for step in task.steps(0, torch.Generator()):
        losses = [
            torch.nn.functional.cross_entropy(
                plain(*plain.inputs(task.data.values, batch)), task.data.labels(batch)
            )
            for batch in torch.cat(list(step)).split(16)
        ]
        optimizer.zero_grad()
        (sum(losses) / 2).backward()
        optimizer.step()
        assert stepper.step(step)["loss"] / 32 == pytest.approx(sum(losses).item() / 2, rel=1e-6)


def test_the_authors_flags(tmp_path):
    flags = (
        "--task NEIGHBORS_MATCH --type GIN --dim 8 --depth 2 --num_layers 4 --train_fraction 0.5 "
        "--max_epochs 2 --eval_every 1 --batch_size 16 --accum_grad 2 --stop TEST --patience 3 "
        "--loader_workers 7 --last_layer_fully_adjacent --no_layer_norm --no_activation "
        "--no_residual --unroll"
    )
    config = succeed("tree", *flags.split(), "--out", tmp_path)["config"]
    assert config == preset("paper", "gin", 2).record | {
        **{"dim": 8, "num_layers": 4, "train_fraction": 0.5, "max_epochs": 2, "eval_every": 1},
        **{"batch_size": 16, "accum_grad": 2, "stop": "test", "patience": 3, "fa": "root"},
        **{"layer_norm": False, "activation": False, "residual": False, "unroll": True},
    }


QUICK = ("tree", "--depth", 2, "--eval-every", 20, "--max-epochs", 200, "--learning-rate", 0.01)


def test_too_few_layers_cannot_learn_unless_the_last_is_fa(tmp_path):
    flags = (*QUICK, "--type", "gat", "--num-layers", 1)
    assert succeed(*flags, "--out", tmp_path / "blind")["train_accuracy"] < 0.4
    assert succeed(*flags, "--out", tmp_path / "fa", "--fa", "root")["train_accuracy"] > 0.5


def test_the_search_stops_at_the_first_width_that_fits(tmp_path):
    flags = ("--max-permutations", 5, "--learning-rate", 0.003, "--max-epochs", 400)
    report = succeed(*QUICK, *flags, "--least-width", 64, 1, 32, "--patience", 4, "--out", tmp_path)
    assert (report["least_width"], [row["dim"] for row in report["tried"]]) == (32, [1, 32])
    assert succeed("report", tmp_path)["tables"]["figure-4"][0]["least_width"] == 32


def test_a_search_that_is_cut_short_claims_nothing(tmp_path):
    status, out, _ = command(*QUICK, "--least-width", "--minutes", 0, "--out", tmp_path)
    assert status == 0
    assert "Least width that fits: none found" in out
    assert "Cut short" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--depth 0", "depth must be between 1 and 12"),
        ("--depth 1000000000", "depth must be between 1 and 12"),
        ("--depth 1 --chain", "depth must be between 2 and 12"),
        ("--type gat --dim 6", "multiple of GAT's 4 heads"),
        ("--type gat --least-width 2 4", "multiple of GAT's 4 heads"),
        ("--least-width --dim 4", "leave out --dim"),
        ("--train_fraction 1", "none for testing"),
        ("--train_fraction 0.01", "none for training"),
        ("--learning-rate nan", "learning_rate must be"),
        ("--batch_size 0", "batch_size must be"),
        ("--minutes -1", "minutes must be"),
        ("--device cuda:99", "no device 'cuda:99'"),
        ("--depth 12 --dim 4096", "lower --dim"),
        ("--depth 8 --preset paper --batch-size 999999", "lower --batch-size"),
        ("--depth 8 --preset paper --eval-every 50000", "lower --eval-every"),
        ("--type mlp", "invalid choice"),
    ],
)
def test_bad_options_leave_no_run_behind(tmp_path, flags, message):
    assert message in refuse("tree", "--preset", "smoke", *flags.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
