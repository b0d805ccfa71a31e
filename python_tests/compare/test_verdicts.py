import numpy as np
import pytest
import torch
from scipy import stats

import oversquash_ext as ox
from oversquash_ext._tools.compare.metrics import METRICS
from oversquash_ext._tools.compare.verdicts import Design, summarise

from compare_support import Net, compared, paths, rows_of


def rows_for(scores, design, metric="accuracy", resampled=None):
    """`scores` has a row for each variant, plain first, and a column for each seed."""
    names = ["plain", *map(str, range(1, len(scores)))]
    seeds = [
        {
            name: {f"test_{metric}": float(scores[variant][seed])}
            | ({} if resampled is None else {"resampled": resampled[variant][seed].tolist()})
            for variant, name in enumerate(names)
        }
        for seed in range(len(scores[0]))
    ]
    return summarise(seeds, METRICS[metric], "train_loss", design)


@pytest.mark.parametrize(
    ("metric", "clear"), [("accuracy", ["better", "worse"]), ("mae", ["worse", "better"])]
)
def test_against_scipy(metric, clear):
    plain, gaining = [0.5, 0.7, 0.6, 0.4], [0.6, 0.81, 0.7, 0.49]
    scores = [plain, gaining, [0.3, 0.5, 0.41, 0.2], [0.55, 0.68, 0.62, 0.41], plain]
    rows = rows_for(scores, Design(1000, 1000, 0), metric)
    assert [row["verdict"] for row in rows] == [None, *clear, *["no clear difference"] * 2]
    low, high = stats.ttest_rel(gaining, plain).confidence_interval(1 - 0.05 / 4)
    assert rows[1]["half_interval"] == pytest.approx((high - low) / 2)


def share_with_a_clear_verdict(tested, seeds, variants, has_folds, gain=0.0, trials=200, draws=30):
    """On one split, a variant is right about mostly the same graphs with every seed."""
    random, clear = np.random.default_rng(0), 0
    for _ in range(trials):
        shape, chance = (1 + variants, seeds, tested), np.full((1 + variants, 1, 1), 0.6 + gain)
        chance[0] = 0.6
        right = random.random(shape) < chance
        resampled = None
        if not has_folds:
            right = np.where(random.random(shape) < 0.1, right, right[:, :1])
            resampled = right[..., random.integers(tested, size=(draws, tested))].mean(3)
        rows = rows_for(right.mean(2), Design(tested, tested, has_folds / 9), resampled=resampled)
        clear += any(row["verdict"] in ("better", "worse") for row in rows)
    return clear / trials


@pytest.mark.parametrize(
    ("tested", "seeds", "variants", "has_folds"),
    [(4, 3, 8, True), (60, 10, 4, True), (60, 10, 2, False)],
    ids=["ties", "folds", "one split"],
)
def test_luck_is_seldom_a_verdict(tested, seeds, variants, has_folds):
    most = stats.binom.ppf(0.95, 200, 0.05) / 200  # Of 200 trials, at a true rate of 5%.
    assert share_with_a_clear_verdict(tested, seeds, variants, has_folds) <= most


def test_on_one_split_the_seeds_alone_would_mistake_luck_for_a_verdict():
    assert share_with_a_clear_verdict(60, 10, 2, False, trials=20, draws=0) > 0.3


@pytest.mark.parametrize("has_folds", [True, False])
def test_a_real_gain_is_one(has_folds):
    assert share_with_a_clear_verdict(400, 5, 1, has_folds, gain=0.15, trials=20) >= 0.8


def test_seeds_on_one_split_do_not_average_its_luck_away():
    """Every seed gives the same difference here, and one test graph makes most of it."""

    def guessing(value):
        model = Net(1, layers=0)
        model.register_forward_hook(lambda own, _, out: 0 * out + value)
        return model

    graphs = paths(40, lambda number, graph: torch.tensor([[30.0 if number == 39 else 0.5]]))
    variant = ox.Variant("higher", make_model=lambda: guessing(1.0))
    options = {"metric": lambda out, y: (out * y).mean() - 0.5 * out.mean(), "seeds": 5}
    splits = (range(10), range(10, 20), range(20, 40))
    row = rows_of(
        compared(lambda: guessing(0.0), graphs, variants=[variant], splits=splits, **options)
    )
    assert row["higher"]["difference"] == pytest.approx(29.5 / 20)
    assert row["higher"]["verdict"] == "no clear difference"
