import math

import pytest
import torch
from torch.nn.functional import conv1d, leaky_relu, max_pool1d, one_hot

from oversquash_ext._data.varmisuse.labels import character_codes, subtokens
from oversquash_ext._data.varmisuse.samples import parse_sample
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments.varmisuse._batch import join
from oversquash_ext.experiments.varmisuse._config import preset
from oversquash_ext.experiments.varmisuse._model import VarMisuseModel
from oversquash_ext.experiments.varmisuse._task import is_correct

from plain_relational import plain_stack
from relational_support import toy_programs, write_programs, write_records
from run_support import log_of, refuse, succeed

TYPES = {"Child": 0, "NextToken": 1, "LastUse": 2, "GuardedByNegation": 6}


def plain_graphs(record, config):
    """The labels, the edges of each type, and those of the last layer, for every node."""
    labels = list(record["ContextGraph"]["NodeLabels"].values())
    edges = [[] for _ in range(11)]
    for name, pairs in record["ContextGraph"]["Edges"].items():
        edges[TYPES[name]] = pairs
    for part in sorted({part for label in labels for part in subtokens(label)}):
        stored = enumerate(record["ContextGraph"]["NodeLabels"].values())
        edges[10] += [[node, len(labels)] for node, label in stored if part in subtokens(label)]
        labels.append(part)
    nodes, slot = range(len(labels)), record["SlotDummyNode"]
    edges += [[pair[::-1] for pair in own] for own in edges]
    edges += [[[v, v] for v in nodes]] * config.self_loops
    first_five = {value for one in record["SymbolCandidates"][:5] for value in one.values()}
    first_five -= {True, False}
    star = [[u, slot] for u in nodes if u not in first_five and labels[u] not in first_five]
    pairs = [[u, v] for u in nodes for v in nodes]
    last = {
        "none": edges,
        "star": [*edges[:6], star, *edges[7:]],
        "all": [*edges[:6], pairs, *edges[7:]],
        "only": [pairs],
    }
    graphs = [edges] * (config.layers - 1) + [last[config.fa]]
    return labels, [[torch.tensor(own).long().view(-1, 2).T for own in one] for one in graphs]


def plain_logits(model, config, record):
    labels, graphs = plain_graphs(record, config)
    x = one_hot(torch.tensor([list(character_codes(label)) for label in labels]), 70).double().mT
    first, second = model.encode[0], model.encode[3]
    x = max_pool1d(leaky_relu(conv1d(x, first.weight, first.bias), 0.2), 5, 1)
    x = leaky_relu(conv1d(x, second.weight, second.bias), 0.2).squeeze(2)
    h = plain_stack(model.stack, config, x, graphs)
    slot = h[record["SlotDummyNode"]]
    candidates = sorted(record["SymbolCandidates"], key=lambda one: not one["IsCorrect"])[:5]
    states = (h[one["SymbolDummyNode"]] for one in candidates)
    logits = [model.score(torch.cat([c, slot, (c @ slot)[None]])) for c in states]
    return torch.cat([*logits, torch.full([5 - len(logits)], -math.inf)])


@pytest.mark.parametrize(
    ("name", "fa"),
    [
        *((name, "all") for name in NAMES),
        *((name, "star") for name in ("ggnn", "rgcn", "rgat")),
        ("rgin", "none"),
        ("film", "only"),
    ],
)
def test_the_model_against_its_equations_on_every_node_and_pair(name, fa):
    records = toy_programs(6)[::5]
    config = preset("paper", name, fa=fa, width=8, layers=3)
    model = VarMisuseModel(config).double().eval()
    ours = model(join(list(map(parse_sample, records)), config, torch.device("cpu")))
    plain = torch.stack([plain_logits(model, config, record) for record in records])
    grads = [
        torch.autograd.grad(logits.log_softmax(1)[:, 0].sum(), list(model.parameters()))
        for logits in (ours, plain)
    ]
    torch.testing.assert_close((ours, grads[0]), (plain, grads[1]))


def test_a_tie_is_not_correct():
    logits = torch.tensor([[1, 1, 0], [1, 0, -math.inf], [0, 1, 0], [math.nan, 0, 0]])
    assert is_correct(logits).tolist() == [False, True, False, False]


def test_candidates_that_cannot_be_told_apart_score_nothing(tmp_path):
    programs = toy_programs(30)
    for program in programs:
        graph = program["ContextGraph"]
        graph |= {"Edges": {}, "NodeLabels": dict.fromkeys(graph["NodeLabels"], "same")}
    write_records(write_programs(tmp_path / "data") / "graphs-test/chunk.jsonl.gz", programs)
    flags = ("--preset", "smoke", "--data", tmp_path / "data", "--out", tmp_path / "run")
    assert succeed("varmisuse", "--fa", *flags)["seen_accuracy"] == 0


def test_it_learns_and_keeps_no_epoch_before_the_eighth(tmp_path, device):
    flags = ("--data", write_programs(tmp_path / "data"), "--out", tmp_path / "run")
    flags += ("--learning-rate", 0.01, "--batch-nodes", 200, "--epochs", 30, "--patience", 1)
    flags += ("--max-held-out", 24, "--dropout", 0, "--device", device)
    report = succeed("varmisuse", "--preset", "smoke", "--model", "rgcn", *flags)
    assert log_of(tmp_path / "run")[5]["validation_accuracy"] == 1
    assert (report["best_epoch"], report["periods"]) == (8, 9)
    assert (report["seen_accuracy"], report["unseen_accuracy"]) == (1, 1)
    assert report["seen_chance"] == pytest.approx((1 / 2 + 1 / 3 + 1 / 4 + 3 / 5) / 6)


def test_the_learning_rate_follows_the_graphs_in_a_batch(tmp_path):
    flags = ("--data", write_programs(tmp_path / "data"), "--out", tmp_path / "run")
    succeed("varmisuse", "--preset", "smoke", "--model", "rgat", "--precision", "bfloat16", *flags)
    rates = [row["learning_rate"] for row in log_of(tmp_path / "run")]
    assert rates == pytest.approx([1.5e-4 * 48 / 30] * 2)


def test_fa_that_would_make_all_candidates_equal_is_refused():
    assert "Use --fa all" in refuse("varmisuse", "--model", "rgin", "--fa", "only")
