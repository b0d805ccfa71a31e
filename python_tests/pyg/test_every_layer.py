"""Each PyG layer, made fully adjacent, against itself on explicit edges in float64."""

import copy
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext._layers import pair_tiles

from pyg_support import (
    ALL_CLASSES,
    FAST,
    PARTLY_FAST,
    Holder,
    assert_autocast_is_as_accurate,
    edge_conv,
    edge_inputs,
    make_default,
    node_inputs,
    problem,
    ran_fast,
    values_of_pairs,
)
from support import Recorder, assert_same_training_step, complete_edges, randomized

SIZES = (0, 4, 1, 2, 7)
REFUSED = {
    "DynamicEdgeConv": "takes no edge_index",
    "FusedGATConv": "takes no edge_index",
    "GravNetConv": "takes no edge_index",
    "HANConv": "takes no edge_index",
    "HGTConv": "takes no edge_index",
    "HypergraphConv": "takes no edge_index",
    "MeshCNNConv": "exactly four neighbours",
    "SignedConv": "takes no edge_index",
    "XConv": "holds no graph layer",
}


def assert_equals_explicit_edges(
    conv, sizes=SIZES, device="cpu", modes=(True, False), call=None, values=None, **keywords
):
    """Returns the changed model."""
    plain, values = Holder(randomized(conv)).to(device), values or {}
    model = ox.fully_adjacent(copy.deepcopy(plain), "conv", **values, **keywords)
    x, edge_index, batch = problem(sizes, device)
    if isinstance(conv, pyg.DNAConv):
        x = torch.stack([x, x.cos()], 1)
    edges = complete_edges(batch, keywords.get("self_pairs", True)).flip(0)
    of_nodes, real = node_inputs(conv, len(x), device), edge_inputs(conv, 20, device)
    if keywords.get("keep_edges"):
        last = getattr(conv, "num_relations", 1) - 1
        new = values_of_pairs(real, edges.size(1), **{"edge_type": last, **values})
        new = {name: torch.cat([real[name], new[name]]) for name in real}
        edges = torch.cat([edge_index, edges], 1)
    else:
        new = values_of_pairs(real, edges.size(1), **values)
    run = model if call is None else call(model)
    for training in modes:
        assert_same_training_step(
            model.train(training),
            plain.train(training),
            lambda x: run(x, edge_index, of_nodes | real, batch=batch),
            lambda x: plain(x, edges, of_nodes | new),
            x,
        )
    return model


@pytest.mark.parametrize("name", ALL_CLASSES)
def test_every_pyg_layer_is_exact_or_refused(name):
    try:
        conv = make_default(name)
    except ImportError as error:
        pytest.skip(str(error))
    if name in REFUSED:
        with pytest.raises((TypeError, ValueError), match=REFUSED[name]):
            ox.fully_adjacent(Holder(conv))
    elif name == "HeteroConv":
        x, edge_index, batch = problem(SIZES)
        x, kind = {"a": x.float()}, ("a", "to", "a")
        expected = conv(x, {kind: complete_edges(batch)})
        out = ox.fully_adjacent(conv)(x, {kind: edge_index}, batch_dict={"a": batch})
        torch.testing.assert_close(out, expected)
    elif name == "WLConv":  # It gives integer colours.
        _, edge_index, batch = problem(SIZES)
        colours = torch.randint(2, batch.shape)
        expected = copy.deepcopy(conv)(colours, complete_edges(batch))
        out = ox.fully_adjacent(Holder(conv))(colours, edge_index, batch=batch)
        assert torch.equal(out, expected)
    elif name == "PANConv":
        pytest.importorskip("torch_sparse")
        x, edge_index, batch = problem(SIZES)
        expected = conv(x.float(), complete_edges(batch))[0]
        out = ox.fully_adjacent(Holder(conv))(x.float(), edge_index, batch=batch)[0]
        torch.testing.assert_close(out, expected)
    else:
        assert_equals_explicit_edges(conv)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_fast_forms_are_exact_and_list_no_pairs(device, name, self_pairs):
    with Recorder() as recorder:
        model = assert_equals_explicit_edges(FAST[name](), device=device, self_pairs=self_pairs)
    assert not any("all_pairs" in str(op) for op, _ in recorder.calls)
    assert ran_fast(model)


@pytest.mark.parametrize("name", PARTLY_FAST)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_options_without_a_fast_form_are_exact(name, self_pairs):
    assert_equals_explicit_edges(PARTLY_FAST[name](), self_pairs=self_pairs)


@pytest.mark.parametrize("aggr", ["lstm", "mul", "variance_preserving"])
@pytest.mark.parametrize("self_pairs", [True, False])
def test_aggregations_that_only_pyg_computes(aggr, self_pairs):
    assert_equals_explicit_edges(pyg.SAGEConv(5, 6, aggr), self_pairs=self_pairs)


def chosen_values(conv):
    real = edge_inputs(conv, 1)
    values = {"edge_weight": 0.7, "edge_type": getattr(conv, "num_relations", 3) // 2}
    if "edge_attr" in real:
        values["edge_attr"] = real["edge_attr"][0] - 0.5
    return {name: values[name] for name in real}


MAKERS = (
    FAST | PARTLY_FAST | {n: lambda n=n: make_default(n) for n in ("NNConv", "RGATConv", "LEConv")}
)


@pytest.mark.parametrize("name", [name for name in MAKERS if edge_inputs(MAKERS[name](), 1)])
@pytest.mark.parametrize("self_pairs", [True, False])
def test_the_pairs_get_the_chosen_weight_features_and_type(name, self_pairs):
    conv = MAKERS[name]()
    assert_equals_explicit_edges(
        conv, modes=[True], values=chosen_values(conv), self_pairs=self_pairs
    )


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_pairs_beside_the_real_edges(name, self_pairs):
    conv = MAKERS[name]()
    values = {} if self_pairs else chosen_values(conv)
    assert_equals_explicit_edges(
        conv, modes=[True], values=values, self_pairs=self_pairs, keep_edges=True
    )


@given(
    name=st.sampled_from(sorted(FAST)),
    sizes=st.lists(st.integers(0, 6), max_size=4),
    self_pairs=st.booleans(),
    keep_edges=st.booleans(),
)
def test_any_batch(name, sizes, self_pairs, keep_edges):
    torch.manual_seed(len(sizes))
    how = {"self_pairs": self_pairs, "keep_edges": keep_edges}
    assert_equals_explicit_edges(FAST[name](), [*sizes, 3], modes=[False], **how)


@pytest.mark.parametrize("name", [*FAST, "RGATConv", "CGConv", "GMMConv", "PDNConv", "DirGNNConv"])
def test_one_layer_alone_needs_no_edge_inputs(name):
    conv = randomized(make_default(name))
    x, _, batch = problem(SIZES)
    edges = complete_edges(batch)
    new = values_of_pairs(edge_inputs(conv, 1), edges.size(1))
    if name == "GENConv learned":  # Its features are optional, so it gets none.
        new = {}
    layer = ox.nn.FullyAdjacent(conv).eval()
    torch.testing.assert_close(layer(x, batch), conv(x, edges, **new))
    if name in FAST:
        assert layer(x[:0], batch[:0]).shape == (0, layer(x, batch).size(1))


@pytest.mark.parametrize("name", [name for name in FAST if " " not in name or "deep" in name])
def test_autocast_gives_pygs_dtype_and_accuracy(device, name):
    conv = FAST[name]().to(device)
    x, _, batch = problem(SIZES * 30, device)  # So that no single flip at a kink decides.
    edges = complete_edges(batch)
    real = {
        k: v.float() if v.is_floating_point() else v
        for k, v in edge_inputs(conv, 1, device).items()
    }
    new = values_of_pairs(real, edges.size(1))
    new.pop("edge_weight", None)
    for dtype in (torch.float32, torch.bfloat16):
        with torch.autocast(device.type, torch.bfloat16):
            out = ox.nn.FullyAdjacent(conv)(x.to(dtype), batch)
            expected = conv(x.to(dtype), edges, **new)
        assert out.dtype == expected.dtype

    def run_pygs(conv, x):
        return conv(
            x, edges, **{k: v.to(x.dtype) if v.is_floating_point() else v for k, v in new.items()}
        )

    ours = ox.nn.FullyAdjacent(copy.deepcopy(conv))
    assert_autocast_is_as_accurate(ours, conv, lambda m, x: m(x, batch), run_pygs, x)


@pytest.mark.parametrize(
    "name",
    [
        *("APPNP", "ChebConv", "GINEConv", "GENConv", "RGCNConv", "FiLMConv relations"),
        *("GATConv features", "EdgeConv deep", "PNAConv", "ResGatedGraphConv"),
        *("LEConv", "GATConv max", "EdgeConv BatchNorm"),
    ],
)
def test_compiles_whole(compile_whole, name):
    assert_equals_explicit_edges(MAKERS[name](), modes=[True], call=compile_whole)


@pytest.mark.parametrize("name", ["RGCNConv", "GCNConv", "GATConv"])
def test_compiles_whole_beside_the_real_edges(compile_whole, name):
    assert_equals_explicit_edges(FAST[name](), modes=[True], call=compile_whole, keep_edges=True)


@pytest.mark.parametrize("name", ["EdgeConv deep", "PNAConv deep", "ResGatedGraphConv max"])
@pytest.mark.parametrize("self_pairs", [True, False])
def test_many_tiles(device, monkeypatch, name, self_pairs):
    monkeypatch.setattr(pair_tiles, "TILE_VALUES", {"cpu": 150, "other": 150})
    assert_equals_explicit_edges(
        FAST[name](), (2, 3, 0, 1, 13, 1, 4), device, [True], self_pairs=self_pairs, max_pairs=0
    )


def test_tiles_keep_nothing_of_quadratic_size_for_backward():
    layer, saved = ox.nn.FullyAdjacent(FAST["EdgeConv deep"](), single_graph=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()), lambda _: None
    ):
        layer(torch.randn(600, 5, requires_grad=True))
    assert 0 < sum(saved) < 600 * 600 / 4


def test_tiles_recompute_with_the_weights_mode_and_dropout_of_the_forward_pass():
    conv = randomized(edge_conv(torch.nn.Dropout(), torch.nn.Linear(6, 6), aggr="sum"))
    layer, (x, _, batch) = ox.nn.FullyAdjacent(conv), problem()
    weight = torch.randn(6, 6, dtype=torch.float64, requires_grad=True)
    swapped = {"nn.2.weight": weight, "nn.2.bias": torch.zeros(6).double()}
    x.requires_grad_()
    total = torch.func.functional_call(layer, swapped, (x, batch)).sum()
    layer.eval()
    # The output is linear in that weight, and affine in x.
    of_weight, of_x, of_bias = torch.autograd.grad(total, [weight, x, conv.nn[0].bias])
    torch.testing.assert_close((of_weight * weight).sum(), total)
    torch.testing.assert_close((of_x * x).sum() + (of_bias * conv.nn[0].bias).sum(), total)


def test_softmax_without_self_pairs_survives_a_far_higher_score():
    conv = pyg.SAGEConv(1, 1, "softmax", root_weight=False, bias=False)
    torch.nn.init.ones_(conv.lin_l.weight)
    x = torch.tensor([[1000.0], [1], [2]], requires_grad=True)
    out = ox.nn.FullyAdjacent(conv, self_pairs=False, single_graph=True)(x)
    torch.testing.assert_close(out[:, 0], torch.tensor([1.7310586, 1000, 1000]))
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("per_graph", [False, True])
def test_cheb_takes_the_lambda_max_that_it_is_given(per_graph):
    conv, (x, edge_index, batch) = randomized(FAST["ChebConv raw"]()), problem()
    others = {
        "lambda_max": torch.tensor([2.0, 3, 5]).double() if per_graph else 3.0,
        "batch": batch,
    }
    expected = conv(x, complete_edges(batch), **others)
    out = ox.fully_adjacent(Holder(conv), steps="all")(x, edge_index, others, batch=batch)
    torch.testing.assert_close(out, expected)


def test_explicit_edges_are_announced_once_and_capped():
    x, edge_index, batch = problem()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = ox.fully_adjacent(Holder(pyg.SuperGATConv(5, 6).double()), max_pairs=53)
        for _ in range(2):
            model(x, edge_index, batch=batch)
    assert [str(warning.message).count("max_pairs=53") for warning in said] == [1]
    with pytest.raises(ValueError, match=r"SuperGATConv 'conv'.*110 pairs exceed max_pairs=53"):
        model(x, edge_index, batch=0 * batch)
