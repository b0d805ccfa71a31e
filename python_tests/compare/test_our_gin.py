import json
import shutil
from pathlib import Path

import networkx as nx
import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import to_dense_adj

from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext._tools.compare.config import GIN_DEFAULTS, NAMES, CompareConfig
from oversquash_ext._tools.compare.inputs import prepare
from oversquash_ext._tools.compare.model import Network, Shape, shape_of

from run_support import (
    assert_same_training,
    command,
    log_of,
    refuse,
    resuming_from,
    succeed,
    toy_tables,
    write_tables,
)
from support import ROOT, complete_edges

SMALL = ("--epochs", 2, "--layers", 2, "--width", 8, "--threads", 1)
CPU = torch.device("cpu")


@pytest.fixture
def data(tmp_path):
    return write_tables(tmp_path / "data", toy_tables(attributes=True))


def accuracies(report):
    return {
        row["variant"]: [run["test_accuracy"] for run in row["runs"]] for row in report["variants"]
    }


def test_all_variants_at_an_equal_budget(data, tmp_path):
    flags = ("compare", "--data", data, *SMALL, "--seeds", 3, "--out", tmp_path / "out")
    report = succeed(*flags)
    assert list(accuracies(report)) == list(GIN_DEFAULTS)
    for row in report["variants"]:
        assert min(row["step_seconds"], row["peak_bytes"]) > 0
        assert [len(log_of(tmp_path / "out" / f"seed-{s}" / row["variant"])) for s in range(3)] == [
            2
        ] * 3
    assert Path(*report["files"]).read_bytes()[:4] == b"\x89PNG"
    status, out, _ = command(*flags)
    assert status == 0
    assert "All differences are within noise" in out


def test_variants_that_are_the_same_model_train_alike(data, tmp_path):
    """So a pair shares its fold, its weights and its batches."""
    flags = ("--variants", "fosr", "--added-edges", 0, "--seeds", 2, "--batch-size", 5)
    succeed("compare", "--data", data, *SMALL, *flags, "--out", tmp_path)
    assert log_of(tmp_path / "seed-0/fosr") == log_of(tmp_path / "seed-0/plain")
    assert log_of(tmp_path / "seed-1/plain") != log_of(tmp_path / "seed-0/plain")


def test_a_run_cut_short_resumes_to_the_same_end(data, tmp_path):
    flags = ("compare", "--data", data, *SMALL, "--seeds", 1, "--variants", "GPS", "sdrf")
    status, out, _ = command(*flags, "--out", tmp_path / "cut", "--minutes", 0)
    assert (status, "No seed is finished" in out) == (0, True)
    for name in ("cut", "whole"):
        report = succeed(*flags, "--out", tmp_path / name)
    assert report["variants"][1]["verdict"] == "too few seeds"
    for variant in ("plain", "sdrf", "gps"):
        assert_same_training(tmp_path / "cut/seed-0" / variant, tmp_path / "whole/seed-0" / variant)


def test_finds_the_remedy_for_a_task_that_needs_distant_nodes(tmp_path):
    """The class says whether the two ends of a path have the same label."""
    tables = {"A": [], "graph_indicator": [], "graph_labels": [], "node_labels": []}
    for graph in range(80):
        ends = graph % 2, graph // 2 % 2
        tables["A"] += [
            [4 * graph + u + 1, 4 * graph + v + 1] for u, v in nx.path_graph(4).to_directed().edges
        ]
        tables["graph_indicator"] += [[graph + 1]] * 4
        tables["node_labels"] += [[ends[0]], [2], [2], [3 + ends[1]]]
        tables["graph_labels"].append([int(ends[0] == ends[1])])
    flags = ("--layers", 1, "--width", 32, "--epochs", 25, "--seeds", 5, "--batch-size", 16)
    flags += ("--learning-rate", 0.005, "--split-copies")  # There are only four such paths.
    data = write_tables(tmp_path / "data", tables)
    report = succeed(
        "compare", "--data", data, "--variants", "fa", *flags, "--out", tmp_path / "out"
    )
    assert accuracies(report)["fa"] == [1] * 5
    assert report["variants"][1]["verdict"] == "better"


@pytest.mark.parametrize("variant", ["plain", "fa", "virtual-node", "expander"])
def test_each_variant_is_pygs_gin_on_the_graph_that_it_stands_for(data, variant):
    inputs = prepare(variant, read_dataset(data, 0).graphs, CompareConfig(), CPU)
    batch, model = inputs.batch(torch.tensor([9, 2, 7])), Network(variant, Shape(4, 6, 3, 2))
    graph_of, edges = batch.graphs.pairs.batch, batch.graphs.edges.edge_index
    h, nodes = model.embed(batch.graphs.x), len(graph_of)
    if variant == "virtual-node":
        spokes = torch.stack([torch.arange(nodes), nodes + graph_of])
        h, edges = torch.cat([h, torch.zeros(3, 6)]), torch.cat([edges, spokes, spokes.flip(0)], 1)
    elif variant == "expander":
        assert batch.new_edges.num_edges > 0
        edges = torch.cat([edges, batch.new_edges.edge_index], 1)
    for mlp in model.layers:
        is_fa = variant == "fa" and mlp is model.layers[-1]
        h = h + pyg.GINConv(mlp.forward)(h, complete_edges(graph_of) if is_fa else edges)
    expected = model.classify(pyg.global_mean_pool(model.norm(h[:nodes]), graph_of))
    torch.testing.assert_close(model(batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["fa-mean", "fa-beside", "fa-all", "fa-beside-all"])
def test_the_weighed_forms_of_fa_against_dense_matrices(data, variant):
    inputs = prepare(variant, read_dataset(data, 0).graphs, CompareConfig(), CPU)
    batch, model = inputs.batch(torch.tensor([9, 2])), Network(variant, Shape(4, 6, 2, 2), True)
    graph_of, h = batch.graphs.pairs.batch, model.embed(batch.graphs.x)
    edges, same = to_dense_adj(batch.graphs.edges.edge_index)[0], graph_of[:, None] == graph_of
    pairs = same / same.sum(1)
    pairs = edges + pairs.fill_diagonal_(0) if "beside" in variant else pairs
    for mlp, matrix in zip(
        model.layers, [pairs if "all" in variant else edges, pairs], strict=True
    ):
        h = h + mlp(h + matrix @ h)
    torch.testing.assert_close(model(batch), model.classify(model.norm(h)), atol=1e-4, rtol=1e-4)


def parameters(variant, shape):
    return sum(weight.numel() for weight in Network(variant, shape).parameters())


def test_parameter_counts_match():
    def count(variant):
        return parameters(variant, shape_of(variant, CompareConfig(), 21, 6))

    assert count("wider") == pytest.approx(count("deeper"), rel=0.02)
    for variant in set(NAMES) - {"wider", "deeper"}:
        assert count(variant) == pytest.approx(count("plain"), rel=0.05)


@pytest.mark.parametrize(("width", "layers", "features"), [(4, 1, 1), (9, 3, 500), (40, 2, 7)])
def test_no_width_matches_better(width, layers, features):
    config = CompareConfig(width=width, layers=layers)
    for variant, peer, step in (("wider", "deeper", 1), ("gps", "plain", 4)):
        goal = parameters("plain", shape_of(peer, config, features, 2))
        chosen = shape_of(variant, config, features, 2)
        others = (chosen._replace(width=other) for other in range(step, 2 * width, step))
        least = min(abs(parameters(variant, other) - goal) for other in others)
        assert abs(parameters(variant, chosen) - goal) == least


def test_attributes_are_scaled_by_the_training_graphs_alone(data):
    inputs, train = (
        prepare("plain", read_dataset(data, 0).graphs, CompareConfig(), CPU),
        torch.arange(9),
    )
    before, after = (one.batch(train).graphs.x for one in (inputs, inputs.standardised(train)))
    assert torch.equal(after[:, :3], before[:, :3])
    assert torch.std_mean(after[:, 3], correction=0) == pytest.approx((1, 0), abs=1e-6)


def test_a_stored_run_opens_and_resumes(data, tmp_path):
    run = shutil.copytree(ROOT / "python_tests/training/stored/version-1/compare", tmp_path / "run")
    assert json.loads((run / "result.json").read_text())["stopped"] == "time budget"
    flags = ("--epochs", 2, "--layers", 1, "--width", 4, "--seeds", 1, "--variants", "fa")
    with resuming_from(run / "seed-0/plain"):
        assert succeed("compare", "--data", data, *flags, "--out", run)["seeds"] == 1


def test_refusals(data, tmp_path):
    flags = ("compare", "--data", data, "--out", tmp_path / "out")
    assert "seeds must be between" in refuse(*flags, "--seeds", 0)
    assert "invalid choice" in refuse(*flags, "--variants", "magic")
    status, _, err = command(*flags, *SMALL, "--variants", "fa", "--learning-rate", 1e30)
    assert (status, "not finite" in err) == (1, True)
