"""`attention_weights`, against the weights of PyG and of users' code on explicit pairs."""

import copy
import itertools
import sys
import threading

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import degree, scatter, softmax, to_dense_batch

import oversquash_ext as ox
from oversquash_ext._common.measure import peak_bytes

from support import assert_equal, complete_edges, randomized, shuffled_batch
from user_layers import HELD_OUT, LAYERS, Case, Model, explicit_pairs, tiny_problem

NAMES = ["GATConv", "GATv2Conv", "TransformerConv"]
# Of the graphs of `tiny_problem`: an isolated node, a graph of one, a hub, and one with a loop.
TARGETS = torch.tensor([8, 3, 4, 6, 1])
PAIR_ATTR = torch.tensor([0.5, -2.0], dtype=torch.float64)


class Holder(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index, edge_attr=None):
        return self.conv(x, edge_index, *[edge_attr] * (edge_attr is not None))


def rows_of(edge_index, alpha, targets, target_row=1):
    """Picks the edges into the targets, and sorts them by target and then by source."""
    source, target = edge_index[1 - target_row].tolist(), edge_index[target_row].tolist()
    kept = [edge for edge, node in enumerate(target) if node in targets]
    kept.sort(key=lambda edge: (target[edge], source[edge]))
    return edge_index[:, kept], alpha.detach().reshape(len(target), -1)[kept]


def assert_same_rows(found, expected):
    assert_equal(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1])


def look(model, *args, targets=TARGETS, **kwargs):
    with ox.attention_weights(model, targets) as weights:
        model(*args, **kwargs)
    return weights


def pygs_weights(conv, x, edge_index, edge_attr=None):
    return conv(x, edge_index, edge_attr, return_attention_weights=True)[1]


def listed(problem, self_pairs, keep_edges):
    """The explicit edges, and their features."""
    explicit = explicit_pairs(problem, self_pairs, keep_edges)
    explicit.edge_attr[problem.edge_index.size(1) * keep_edges :] = PAIR_ATTR
    return explicit.edge_index, explicit.edge_attr


@pytest.mark.parametrize("route", ["PyG", "ours", "own code"])
@pytest.mark.parametrize("name", NAMES)
def test_stock_layers_give_pygs_weights_before_dropout(name, route):
    p = tiny_problem(5, 2)
    for self_pairs, keep_edges, edge_dim, loops in itertools.product(
        [True, False], [True, False], [None, 2], [True, False][: 1 + (name != "TransformerConv")]
    ):
        built = {"heads": 3, "edge_dim": edge_dim, "dropout": 0.5 * (self_pairs != keep_edges)}
        built |= {} if loops else {"add_self_loops": False}
        theirs = randomized(getattr(pyg, name)(5, 4, **built).double())
        conv = getattr(ox.nn if route == "ours" else pyg, name)(5, 4, **built).double()
        conv.load_state_dict(theirs.state_dict())
        if route == "own code":
            conv.register_message_forward_hook(lambda *_: None)
        options = {"self_pairs": self_pairs, "keep_edges": keep_edges}
        model = ox.fully_adjacent(Holder(conv), edge_attr=edge_dim and PAIR_ATTR, **options)
        found = look(model, p.x, p.edge_index, edge_dim and p.edge_attr, batch=p.batch)
        assert ("own code" in ox.explain(model)) == (route == "own code")
        edge_index, edge_attr = listed(p, **options)
        expected = pygs_weights(theirs.eval(), p.x, edge_index, edge_dim and edge_attr)
        assert_same_rows(found["conv"], rows_of(*expected, TARGETS))


@pytest.mark.parametrize("is_own_code", [False, True])
@pytest.mark.parametrize("keep_edges", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_pair_that_weighs_one_nth_counts_as_one_among_n_copies_of_each_edge(
    name, keep_edges, is_own_code
):
    x, edges = torch.randn(4, 5).double(), torch.tensor([[0, 2, 3], [1, 1, 0]])
    conv = randomized(getattr(pyg, name)(5, 4, heads=2).double())
    pairs = complete_edges(torch.zeros(4, dtype=torch.long), self_pairs=name == "TransformerConv")
    loops = torch.arange(4 * (name != "TransformerConv")).expand(2, -1)
    whole = torch.cat([edges[:, : 3 * keep_edges], loops], 1)
    theirs = copy.deepcopy(conv)
    theirs.add_self_loops = False
    alpha = pygs_weights(theirs, x, torch.cat([whole.repeat_interleave(4, 1), pairs], 1))[1]
    copies, of_pairs = alpha.split([4 * whole.size(1), pairs.size(1)])
    merged = torch.cat([copies.unflatten(0, (-1, 4)).sum(1), of_pairs])
    if is_own_code:
        conv.register_message_forward_hook(lambda *_: None)
    options = {"keep_edges": keep_edges, "edge_weight": "mean", "single_graph": True}
    found = look(ox.fully_adjacent(Holder(conv), **options), x, edges, targets=[1, 3])
    assert_same_rows(found["conv"], rows_of(torch.cat([whole, pairs], 1), merged, [1, 3]))


@pytest.mark.parametrize("name", NAMES)
def test_the_module_on_an_unsorted_batch_with_a_mask_of_targets(name):
    batch, conv = shuffled_batch([150, 0, 3]), randomized(getattr(pyg, name)(5, 4, heads=2))
    x, chosen = torch.randn(153, 5).double(), torch.arange(153) % 9 > 0  # in several blocks
    found = look(ox.nn.FullyAdjacent(conv), x, batch, targets=chosen)
    expected = pygs_weights(conv, x, complete_edges(batch))
    assert_same_rows(found[""], rows_of(*expected, set(chosen.nonzero()[:, 0].tolist())))
    nothing = look(ox.nn.FullyAdjacent(conv), x, batch, targets=[])[""]
    assert [own.shape for own in nothing] == [(2, 0), (0, 2)]


@pytest.mark.parametrize("name", NAMES)
def test_a_reversed_layer_has_its_targets_in_the_first_row(name):
    p, conv = tiny_problem(5, 2), getattr(pyg, name)(5, 4, flow="target_to_source").double()
    expected = pygs_weights(conv, p.x, complete_edges(p.batch))
    found = look(ox.nn.FullyAdjacent(conv), p.x, p.batch)
    assert_same_rows(found[""], rows_of(*expected, TARGETS, target_row=0))


@pytest.mark.parametrize("is_own_code", [False, True])
@pytest.mark.parametrize("edge_weight", [None, "mean"])
@pytest.mark.parametrize("name", NAMES)
def test_between_two_sets(name, edge_weight, is_own_code):
    """Targets 0 to 3 get a loop from GAT, and the last has no source in its graph."""
    batches = torch.tensor([0, 1, 0, 1]), torch.tensor([0, 1, 0, 1, 1, 0, 2])
    x, targets = (torch.randn(4, 5).double(), torch.randn(7, 3).double()), [1, 2, 5, 6]
    conv = randomized(getattr(pyg, name)((5, 3), 4, heads=2).double())
    edges, alpha = pygs_weights(conv, x, (batches[0][:, None] == batches[1]).nonzero().T)
    if edge_weight and name != "TransformerConv":
        alpha = softmax((alpha * (1 + (edges[:1] == edges[1:]).T)).log(), edges[1])
    if is_own_code:
        conv.register_message_forward_hook(lambda *_: None)
    found = look(ox.nn.FullyAdjacent(conv, edge_weight=edge_weight), x, batches, targets=targets)
    assert_same_rows(found[""], rows_of(edges, alpha, targets))


def test_each_node_type_has_targets_of_its_own():
    x, types = (
        {"a": torch.randn(3, 5), "b": torch.randn(6, 5)},
        [("a", "to", "b"), ("b", "to", "a")],
    )
    convs = {own: pyg.GATv2Conv(5, 4, add_self_loops=False) for own in types}
    pairs = {own: torch.ones(len(x[own[0]]), len(x[own[2]])).nonzero().T for own in types}
    model, targets = Holder(pyg.HeteroConv(convs)), dict(zip(types, ([5], [0, 2]), strict=True))
    names = {own: f"conv.convs.<{'___'.join(own)}>" for own in types}
    expected = {
        names[own]: rows_of(*pygs_weights(convs[own], (x[own[0]], x[own[2]]), pairs[own]), chosen)
        for own, chosen in targets.items()
    }
    ox.fully_adjacent(model, list(names.values()), single_graph=True)
    edges = {own: torch.zeros(2, 1, dtype=torch.long) for own in types}
    found = look(model, x, edges, targets={names[own]: targets[own] for own in types})
    assert found.keys() == expected.keys()
    for name in expected:
        assert_same_rows(found[name], expected[name])


class ThreeSteps(pyg.AGNNConv):
    def forward(self, x, edge_index):
        for _ in range(3):
            x = self.propagate(edge_index, x=x, x_norm=x)
        return x


@pytest.mark.parametrize("steps", [[2], [0, 2], [0, 1]])
def test_only_the_steps_on_pairs_give_weights(steps):
    p, conv = tiny_problem(5, 2), ThreeSteps().double()
    x, pairs, expected = p.x / 2, complete_edges(p.batch), []
    for step in range(3):
        if step in steps:
            alpha = softmax(conv.beta * (x[pairs[0]] * x[pairs[1]]).sum(1), pairs[1])
            expected.append(rows_of(pairs, alpha, TARGETS))
        x = conv.propagate(pairs if step in steps else p.edge_index, x=x, x_norm=x)
    model = ox.fully_adjacent(Holder(conv), steps=steps)
    found = look(model, p.x / 2, p.edge_index, batch=p.batch).runs("conv")
    for both in zip(found, expected, strict=True):
        assert_same_rows(*both)


def test_a_dense_layer_numbers_the_real_nodes():
    p, dense = tiny_problem(5, 2), randomized(pyg.DenseGATConv(5, 4, heads=2).double())
    sparse = pyg.GATConv(5, 4, heads=2).double()
    sparse.load_state_dict(
        {key: own[0] if "att" in key else own for key, own in dense.state_dict().items()}
    )
    x, mask = to_dense_batch(p.x, p.batch)
    model = ox.fully_adjacent(Holder(dense))
    expected = rows_of(*pygs_weights(sparse, p.x, complete_edges(p.batch)), TARGETS)
    assert_same_rows(look(model, x, torch.zeros(4, 6, 6), mask)["conv"], expected)
    assert_same_rows(look(ox.nn.FullyAdjacent(dense), x, mask=mask)[""], expected)


class ByDegreeAndStatistics(nn.Module):
    """Its scores change if any edge or node is left out, and it draws random numbers."""

    def __init__(self, step=lambda score: score):
        super().__init__()
        self.score, self.norm, self.step = nn.Linear(10, 2), nn.BatchNorm1d(2), step

    def forward(self, x, edge_index):
        row, col = edge_index
        x = nn.functional.dropout(x, 0.3, self.training)
        score = self.norm(self.score(torch.cat([x[row], x[col]], 1)).tanh())
        score = self.step(score) * degree(row, len(x), x.dtype)[row, None]
        alpha = softmax(score, col, num_nodes=len(x))
        return scatter(alpha.sum(1, keepdim=True) * x[row], col, dim_size=len(x))


def recorded_softmaxes(layer, monkeypatch):
    """Notes each result of PyG's softmax in the layer's file, and the edges it propagates on."""
    seen, original = {}, softmax

    def recording(*args, **kwargs):
        seen["alpha"] = original(*args, **kwargs)
        return seen["alpha"]

    monkeypatch.setattr(sys.modules[type(layer).__module__], "softmax", recording)
    if isinstance(layer, pyg.MessagePassing):
        layer.register_propagate_forward_pre_hook(lambda _, given: seen.update(edges=given[0]))
    return seen


def of_nodes(make):
    return Case(lambda *_: make(), lambda layer, p: layer(p.x, p.edge_index))


USERS = {
    **{name: LAYERS[name] for name in ("GRIT", "GAT by hand", "edge_update")},
    **{name: HELD_OUT[name] for name in ("AttentiveFP", "DeeperGCN")},
    "AGNNConv": of_nodes(pyg.AGNNConv),
    "SuperGATConv": of_nodes(lambda: pyg.SuperGATConv(8, 3, heads=2)),
    "GeneralConv": of_nodes(lambda: pyg.GeneralConv(8, 3, attention=True, heads=2)),
}


@pytest.mark.parametrize("keep_edges", [False, True])
@pytest.mark.parametrize("name", USERS)
def test_other_layers_give_the_result_of_their_softmax(name, keep_edges, monkeypatch):
    p, theirs = tiny_problem(8, 2), Model(USERS[name], 8, 2).double().eval()
    found = look(ox.fully_adjacent(copy.deepcopy(theirs), "layer", keep_edges=keep_edges), *p)
    seen = recorded_softmaxes(theirs.layer, monkeypatch)
    theirs(*(explicit := explicit_pairs(p, keep_edges=keep_edges)))
    edges = seen.get("edges", explicit.edge_index)
    assert_same_rows(found["layer"], rows_of(edges, seen["alpha"], TARGETS))


@pytest.mark.parametrize("lists_pairs", [False, True])
def test_degrees_statistics_random_features_and_hooks_have_their_effect(lists_pairs, monkeypatch):
    step = (lambda score: score.cumsum(0).sin()) if lists_pairs else (lambda score: score)
    p, theirs = tiny_problem(5, 2), ByDegreeAndStatistics(step).double()
    theirs.score.register_forward_hook(lambda *given: 3 * given[-1])
    model = ox.fully_adjacent(Holder(copy.deepcopy(theirs)), keep_edges=True)
    torch.manual_seed(1)
    found = look(model, p.x, p.edge_index, batch=p.batch)
    seen, edges = recorded_softmaxes(theirs, monkeypatch), explicit_pairs(p, True, True).edge_index
    torch.manual_seed(1)
    theirs(p.x, edges)
    assert_same_rows(found["conv"], rows_of(edges, seen["alpha"], TARGETS))


class ByHand(nn.Module):
    def __init__(self, offset=0, by=1, into=1):
        super().__init__()
        self.offset, self.by, self.into = offset, by, into

    def forward(self, x, edge_index):
        terms = torch.exp((x[edge_index[0]] * x[edge_index[1]]).sum(1) / 4)
        sums = x.new_zeros(len(x)).index_add(0, edge_index[self.by], terms) + self.offset
        alpha = terms / sums[edge_index[self.by]]
        messages = alpha[:, None] * x[edge_index[1 - self.into]]
        return torch.zeros_like(x).index_add(0, edge_index[self.into], messages)


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("edge_weight", [None, "mean"])
def test_a_softmax_written_by_hand(end, edge_weight):
    p, options = tiny_problem(5, 2), {"keep_edges": True, "edge_weight": edge_weight}
    model = ox.fully_adjacent(Holder(ByHand(by=end, into=end)), **options)
    edges = explicit_pairs(p, keep_edges=True).edge_index
    score = (p.x[edges[0]] * p.x[edges[1]]).sum(1) / 4
    if edge_weight:
        score[19:] -= p.batch.bincount()[p.batch[edges[0, 19:]]].double().log()
    expected = rows_of(edges, softmax(score, edges[end]), TARGETS, end)
    assert_same_rows(look(model, p.x, p.edge_index, batch=p.batch)["conv"], expected)


@pytest.mark.parametrize(
    ("conv", "message"),
    [
        (ByHand(offset=1), "do not sum to 1"),
        (ByHand(by=0), "edges that leave each node"),
        (pyg.GCNConv(5, 5), "No fully-adjacent attention layer"),
        (pyg.FeaStConv(5, 5, heads=2), "No fully-adjacent attention layer"),  # over its heads
    ],
)
def test_what_is_no_softmax_into_the_targets_is_refused(conv, message):
    with pytest.raises(ValueError, match=message):
        look(ox.nn.FullyAdjacent(conv), torch.randn(9, 5), torch.zeros(9, dtype=torch.long))


@pytest.mark.parametrize(
    "make", [lambda: pyg.GATv2Conv(5, 5, dropout=0.5), ByDegreeAndStatistics], ids=["fast", "own"]
)
def test_looking_changes_nothing(make):
    p, plain = tiny_problem(5, 2), ox.fully_adjacent(Holder(make().double()), keep_edges=True)
    results = []
    for model, is_watched in ((copy.deepcopy(plain), True), (plain, False)):
        calls = []
        for part in (model.conv, next(own for own in model.conv.children() if [*own.parameters()])):
            part.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(0)
        with ox.attention_weights(model, TARGETS) if is_watched else torch.enable_grad():
            out = model(p.x, p.edge_index, batch=p.batch)
            out.square().sum().backward()
        gradients = [own.grad for own in model.parameters()]
        state = [out, *gradients, *model.buffers(), torch.get_rng_state()]
        results.append(([own.tolist() for own in state], len(calls), ox.explain(model)))
    assert results[0] == results[1]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend, self.pool = (
            ox.nn.FullyAdjacent(kind(5, 5), single_graph=True)
            for kind in (pyg.GATConv, pyg.GCNConv)
        )

    def embed(self, x):
        return self.pool(checkpoint(self.attend, self.attend(x), use_reentrant=False))


def test_each_run_by_any_method_is_given_but_no_replay():
    model, x, pairs = Twice(), torch.randn(3, 5), complete_edges(torch.zeros(3, dtype=torch.long))
    with ox.attention_weights(model, 2) as weights:
        model.embed(x).sum().backward()
    model.embed(x)
    assert list(weights) == ["attend"]
    for found, given in zip(weights.runs("attend"), (x, model.attend(x)), strict=True):
        assert_same_rows(found, rows_of(*pygs_weights(model.attend.conv, given, pairs), [2]))
    with pytest.raises(ValueError, match=r"2 times. weights.runs\('attend'\)"):
        weights["attend"]
    with pytest.raises(KeyError, match="'pool' gave no attention weights"):
        weights["pool"]


def test_each_thread_sees_its_own_calls():
    model = ox.nn.FullyAdjacent(pyg.GATConv(5, 4), single_graph=True)
    barrier, found = threading.Barrier(3, timeout=60), {}

    def work(nodes):
        with ox.attention_weights(model, nodes - 1) as weights:
            barrier.wait()
            model(torch.randn(nodes, 5))
            barrier.wait()
        found[nodes] = weights[""][0].tolist()

    threads = [threading.Thread(target=work, args=(nodes,)) for nodes in (2, 3)]
    for thread in threads:
        thread.start()
    barrier.wait()
    model(torch.randn(7, 5))
    barrier.wait()
    for thread in threads:
        thread.join()
    assert found == {2: [[0, 1], [1, 1]], 3: [[0, 1, 2], [2, 2, 2]]}


@pytest.mark.parametrize("make", [lambda: pyg.GATConv(5, 4), ByHand], ids=["fast", "own"])
def test_a_model_that_was_compiled_before_anyone_looked(make):
    p, model = tiny_problem(5, 2), ox.fully_adjacent(Holder(make().double()))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    compiled(p.x, p.edge_index, batch=p.batch)
    with ox.attention_weights(model, TARGETS) as weights:
        compiled(p.x, p.edge_index, batch=p.batch)
    assert_same_rows(weights["conv"], look(model, p.x, p.edge_index, batch=p.batch)["conv"])


class BySource(nn.Module):
    def forward(self, x, edge_index):
        row, col = edge_index
        return scatter(softmax(x[row], col, num_nodes=len(x)) * x[row], col, dim_size=len(x))


@pytest.mark.parametrize("make", [lambda: pyg.GATConv(4, 2, heads=4), BySource])
def test_three_rows_of_a_large_graph_take_the_memory_of_three_rows(make):
    model, x = ox.nn.FullyAdjacent(make(), single_graph=True), torch.randn(50_000, 4)
    found, cpu = [], torch.device("cpu")
    alone = peak_bytes(lambda: model(x), cpu)
    looking = peak_bytes(lambda: found.extend(look(model, x, targets=[0, 7, 49_999])[""]), cpu)
    assert found[1].shape == (150_000, 4)
    torch.testing.assert_close(found[1].view(3, -1, 4).sum(1), torch.ones(3, 4), atol=1e-4, rtol=0)
    assert looking - alone < 8 * sum(own.nbytes for own in found)


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        ([3], IndexError, "GATConv.*3"),
        ([-1], IndexError, "GATConv.*-1"),
        ([0.5], TypeError, "bool, int32 or int64"),
        ([True], ValueError, "3 targets, but their mask has 1"),
        ([[0]], ValueError, "one dimension"),
        ({"conv": [0]}, ValueError, r"layers are \['attend', 'pool'\]"),
        ({"pool": [0]}, ValueError, r"No fully-adjacent attention layer ran among \['pool'\]"),
    ],
)
def test_wrong_targets_are_named(targets, error, message):
    model = Twice()
    with pytest.raises(error, match=message), ox.attention_weights(model, targets):
        model.embed(torch.randn(3, 5))
    model.embed(torch.randn(2, 5))  # Nobody is left looking.


def test_an_unchanged_model_is_refused_at_once():
    with pytest.raises(ValueError, match="GAT has no fully-adjacent attention layer"):
        ox.attention_weights(pyg.GAT(5, 4, 2), [0]).__enter__()


@pytest.mark.parametrize("name", NAMES)
def test_pygs_flag_is_refused_just_where_pyg_would_return_weights(name):
    p, conv = tiny_problem(5, 2), getattr(pyg, name)(5, 4).double()
    flags = [None, False, True]
    returns = [conv(p.x, p.edge_index, return_attention_weights=flag) for flag in flags]
    model = ox.fully_adjacent(Holder(conv), single_graph=True)
    for flag, returned in zip(flags, returns, strict=True):
        conv.register_forward_pre_hook(
            lambda _, args, __, flag=flag: (args, {"return_attention_weights": flag}),
            with_kwargs=True,
        )
        if isinstance(returned, tuple):
            with pytest.raises(ValueError, match=r"attention_weights\(model, targets\)"):
                model(p.x, p.edge_index)
        else:
            assert model(p.x, p.edge_index).shape == returned.shape
