"""`ox.compare` on each kind of data, label and split."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import SAGEConv

import oversquash_ext as ox
from oversquash_ext._tools.compare.metrics import average_precision, roc_auc

from compare_support import Net, compared, path, paths, rows_of, runs_of

SPLIT = {"train": range(12), "valid": [12, 13, 14, 15], "test": np.arange(16, 20)}


def batch_of(graphs, numbers):
    return Batch.from_data_list([graphs[number] for number in numbers])


@pytest.mark.parametrize("higher", [True, False])
def test_it_is_a_plain_loop_that_tests_the_best_validation_epoch(higher):
    graphs, start = paths(), Net()
    model, history = copy.deepcopy(start), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    train, validation, test = (batch_of(graphs, part) for part in SPLIT.values())
    for _ in range(4):
        optimizer.zero_grad()
        cross_entropy(model(train), train.y).backward()
        optimizer.step()
        history.append([cross_entropy(model(own), own.y).item() for own in (validation, test)])
    best = (max if higher else min)(history)
    result = compared(
        lambda: copy.deepcopy(start),
        graphs,
        splits=SPLIT,
        metric=cross_entropy,
        higher_is_better=higher,
        optimizer=lambda weights: torch.optim.SGD(weights, 0.05),
        epochs=4,
    )
    (run,) = runs_of(result)["plain"]
    assert run["best_epoch"] == history.index(best) + 1
    assert [run["validation_score"], run["test_score"]] == pytest.approx(best, rel=1e-5)


def gapped(number, graph):
    labels = torch.tensor([number % 2, number // 2 % 2, number % 2], dtype=torch.float32)
    return labels.index_fill(0, torch.tensor(number % 3), torch.nan)


@pytest.mark.parametrize(
    ("label", "outputs", "pools", "metric"),
    [
        (lambda number, graph: number % 3, 3, True, "accuracy"),
        (gapped, 3, True, "average_precision"),
        (lambda number, graph: torch.tensor([number / 7]), 1, True, "mae"),
        (lambda number, graph: graph.x % 3 - (graph.x == 0).long(), 3, False, "accuracy"),
        (lambda number, graph: graph.x[:, None] / torch.tensor([3, 5]), 2, False, "mae"),
    ],
    ids=["classes", "labels", "numbers", "node classes", "node numbers"],
)
def test_the_labels_choose_the_loss_and_the_metric(label, outputs, pools, metric):
    result = compared(lambda: Net(outputs, 1, pools), paths(label=label), splits=SPLIT)
    report = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (report["metric"], report["higher_is_better"]) == (metric, metric != "mae")
    assert report["variants"][0][f"test_{metric}"] >= 0


def test_missing_labels_reach_no_loss_that_cannot_take_them():
    def run(**options):
        return runs_of(compared(lambda: Net(3), paths(label=gapped), splits=SPLIT, **options))

    assert run(loss=binary_cross_entropy_with_logits) == run()
    with pytest.raises(ValueError, match=r"Mask y\.isnan"):
        run(metric=lambda out, y: (out - y).abs().mean())


def test_ranking_metrics_against_their_definitions():
    generator = torch.Generator().manual_seed(0)
    out = torch.randint(5, (60, 3), generator=generator).float()  # With ties.
    y = torch.randint(3, (60, 3), generator=generator).float()
    y[y == 2], y[:, 2] = torch.nan, 1
    precisions, areas = [], []
    for scores, labels in zip(out.T[:2], y.T[:2], strict=True):
        hits, misses = scores[labels == 1], scores[labels == 0]
        above = [(hits >= own).sum() / (torch.cat([hits, misses]) >= own).sum() for own in hits]
        precisions.append(np.mean(above))
        areas.append(stats.mannwhitneyu(hits, misses).statistic / len(hits) / len(misses))
    assert average_precision(out, y) == pytest.approx(np.mean(precisions))
    assert roc_auc(out, y) == pytest.approx(np.mean(areas))


def test_every_form_of_a_split_means_the_same():
    graphs, numbers = paths(), [list(part) for part in SPLIT.values()]
    masks = [torch.isin(torch.arange(20), torch.tensor(part)) for part in numbers]
    expected = runs_of(compared(splits=SPLIT))
    for splits in (numbers, tuple(masks), [SPLIT], [mask[:, None].byte() for mask in masks]):
        assert runs_of(compared(splits=splits)) == expected
    parts = {"train": graphs[:12], "val": graphs[12:16], "test": graphs[16:]}
    assert runs_of(compared(graphs=parts)) == expected


def test_masks_keep_the_nodes_of_one_graph_apart():
    graph, seen = path(12, torch.Generator(), y=torch.arange(12.0)[:, None]), []
    part = torch.stack([torch.arange(12) % 3, (torch.arange(12) + 1) % 3], 1)
    graph.train_mask, graph.val_mask, graph.test_mask = (part == own for own in range(3))

    def noted(out, y):
        seen.append((out.requires_grad, *{int(own) % 3 for own in y}, len(y)))
        return mse_loss(out, y)

    compared(lambda: Net(1, pools=False), graph, loss=noted, metric=noted, seeds=2)
    first, second = [(True, 0, 4), (False, 1, 4), (False, 2, 4)], [(True, 2, 4), (False, 0, 4)]
    assert seen[-6:] == [*first, *second, (False, 1, 4)]


def numbered(number, graph):
    return torch.tensor([[float(number)]])


def test_drawn_folds_keep_copies_together_whatever_their_ids():
    graphs, seen = [own.clone() for own in paths(12, numbered) * 3], {True: set(), False: set()}
    for number, graph in enumerate(graphs):
        graph.idx, graph.name = number, f"graph {number}"

    def noted(out, y):
        seen[out.requires_grad] |= set(y.flatten().tolist())
        return mse_loss(out, y)

    compared(lambda: Net(1), graphs, loss=noted, metric=noted)
    assert (len(seen[True] | seen[False]), seen[True] & seen[False]) == (12, set())


def test_graphs_that_differ_in_what_the_model_reads_are_no_copies():
    class Warmed(Net):
        def forward(self, batch):
            return super().forward(batch) + batch.heat[:, None]

    graphs = [paths(1)[0].update({"heat": n / 9, "y": torch.tensor([n % 2])}) for n in range(20)]
    assert compared(Warmed, graphs).to_dict()["ok"]
    with pytest.raises(ValueError, match="copies of only 1"):
        compared(Net, graphs)


def test_repeats_in_given_splits_are_scored_apart():
    graphs = paths(label=numbered)
    graphs[19] = graphs[0].clone()
    result = compared(lambda: Net(1), graphs, splits=SPLIT, metric=lambda out, y: y.mean())
    row = rows_of(result)["plain"]
    assert (row["test_score"], row["test_score_without_repeats"]) == (51 / 4, 17)
    assert "1 of the 4 test graphs repeat" in str(result)


SHARED = Net()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": SPLIT | {"test": [3, 17]}}, "graph 3 is in train and again in test"),
        ({"splits": [SPLIT, SPLIT]}, "both test graph 16"),
        ({"splits": SPLIT, "graphs": paths(10) * 2}, "copies of training"),
        ({"splits": {"train": [0], "test": [1]}}, "one each of train, val"),
        ({"splits": SPLIT | {"test": [20]}}, "graphs are 0 to 19"),
        ({"splits": SPLIT | {"test": [True, False]}}, "a mask with 20 rows"),
        ({"splits": SPLIT | {"test": [16, 18]}, "metric": "roc_auc"}, "no label has both classes"),
        ({"graphs": []}, "a list of Data"),
        ({"make_model": SHARED}, "a function that builds a model"),
        ({"make_model": lambda: SHARED}, "the same weights each time"),
        ({"make_model": lambda: SAGEConv(8, 2)}, r"model\(batch\)"),
        ({"graphs": paths(label=lambda number, graph: number)}, "a logit for each"),
        (
            {"make_model": lambda: Net(1), "loss": lambda out, y: mse_loss(out, y / 1)},
            "target size",
        ),
        ({"metric": "mae"}, "no metric for classes"),
        ({"seeds": 1.5}, "a whole number"),
    ],
)
def test_refusals(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        compared(**options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_users_data_and_random_state_are_left_alone():
    class Rude(Net):
        def forward(self, batch):
            assert batch.x.max() < 8
            out = super().forward(batch) + random.random() + np.random.rand() * torch.rand(2)
            if not self.training:
                batch.x += 8
            batch.edge_attr = None
            return out

    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    graphs, before = paths(), state()
    with torch.no_grad():
        runs = runs_of(compared(Rude, graphs, epochs=2, variants=["fosr", ox.Variant("same")]))
    assert state() == before
    assert runs["same"] == runs["plain"]
    for graph, fresh in zip(graphs, paths(), strict=True):
        torch.testing.assert_close(graph.to_dict(), fresh.to_dict())


def test_heterogeneous_graphs():
    class Readers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = SAGEConv((3, 2), 2)

        def forward(self, batch):
            return self.conv(
                (batch["book"].x, batch["reader"].x), batch["book", "reader"].edge_index
            )

    graph = HeteroData(book={"x": torch.randn(5, 3)})
    graph["reader"].update({"x": torch.randn(20, 2), "y": torch.arange(20) % 2})
    graph["book", "reader"].edge_index = torch.stack([torch.arange(20) % 5, torch.arange(20)])
    report = compared(Readers, graph, variants=None).to_dict()
    assert [row["variant"] for row in report["variants"]] == ["plain", "fa", "fa-beside"]
    assert "fosr cannot apply: the graphs are heterogeneous" in report["assumptions"]


def test_seeds_may_be_listed_and_a_model_that_fixes_its_own_is_noted():
    def seeded():
        torch.manual_seed(12345)
        return Net()

    listed, counted = compared(seeded, seeds=[0, 1]), compared(seeds=2)
    assert listed.to_dict()["seeds"] == 2
    assert ["same weights" in str(own) for own in (listed, counted)] == [True, False]
    with pytest.raises(ValueError, match="seeds=2, and seed="):
        compared(seeds=[41, 42])


def test_a_measurement_of_minus_one_is_no_missing_class():
    graphs, seen = paths(label=lambda number, graph: torch.tensor([number % 3 - 1.0])), set()

    def likelihood(out, y):
        seen.update(y.tolist())
        return torch.nn.functional.gaussian_nll_loss(out[:, 0], y, out[:, 1].exp())

    compared(graphs=graphs, loss=likelihood, metric=likelihood, higher_is_better=False)
    assert seen == {-1, 0, 1}
