"""What each variant does to the user's model and graphs."""

import copy

import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import GCNConv, Sequential, global_mean_pool
from torch_geometric.transforms import VirtualNode

import oversquash_ext as ox
from oversquash_ext._tools.compare.config import FA_FORMS, GIN_ONLY, NAMES, CompareConfig
from oversquash_ext._tools.compare.pyg_graphs import Graphs
from oversquash_ext._tools.compare.variants import changed_model, rewiring_of

from compare_support import Net, compared, paths, rows_of, runs_of

BATCH = Batch.from_data_list(paths(3))


@pytest.mark.parametrize("pools", [True, False], ids=["graphs", "nodes"])
def test_each_variant_trains_another_model(pools):
    names = [name for name in NAMES if name not in GIN_ONLY]
    graphs = paths(10) if pools else paths(10, lambda number, graph: graph.x % 2)
    result = compared(lambda: Net(pools=pools), graphs, variants=names, epochs=2, added_edges=2)
    losses = {name: runs[0]["train_loss"] for name, runs in runs_of(result).items()}
    assert (list(losses), len(set(losses.values()))) == (names, len(names))


@pytest.mark.parametrize("name", FA_FORMS)
def test_the_forms_of_fa_against_dense_matrices(name):
    model, same = Net().double(), (BATCH.batch[:, None] == BATCH.batch).double()
    pairs = same if name == "fa" else same / same.sum(1, keepdim=True)
    h, (source, target) = model.atoms(BATCH.x), BATCH.edge_index
    for conv in model.convs:
        messages = (h[source] + model.bonds(BATCH.edge_attr)).relu()
        heard = torch.zeros_like(h).index_add(0, target, messages)
        if name.endswith("all") or conv is model.convs[-1]:
            beside = heard + pairs.clone().fill_diagonal_(0) @ h.relu()
            heard = beside if "beside" in name else pairs @ h.relu()
        h = h + conv.nn(h + heard)
    expected = model.head(global_mean_pool(h, BATCH.batch))
    torch.testing.assert_close(changed_model(name, model, BATCH.clone)(BATCH), expected)


def test_the_virtual_node_starts_silent_and_then_joins_each_graph_alone():
    plain = Net(pools=False)
    model = changed_model("virtual-node", copy.deepcopy(plain), BATCH.clone)
    assert torch.equal(model(BATCH), plain(BATCH))
    torch.nn.init.normal_(model.mlps[0][-1].weight)
    other = BATCH.clone()
    other.x[0] = (other.x[0] + 1) % 8
    assert torch.equal((model(other) != model(BATCH)).any(1), BATCH.batch == 0)


def test_new_edges_get_zeros_and_a_relation_that_the_model_knows():
    graphs = paths(3)
    for graph in graphs:
        graph.edge_type, graph.length = graph.edge_attr.clone(), torch.ones(graph.num_edges)
    rewire = rewiring_of("fosr", Graphs(graphs), CompareConfig(added_edges=1))
    rewired = rewire(graphs[0].clone())
    for name in ("edge_attr", "edge_type", "length"):
        assert rewired[name].tolist() == [*graphs[0][name].tolist(), 0, 0]


def test_seeds_are_paired_even_with_lazy_weights_and_dropout():
    class Lazy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = GCNConv(-1, 2)

        def forward(self, batch):
            x = torch.nn.functional.dropout(batch.x[:, None] / 8, 0.5, self.training)
            return global_mean_pool(self.conv(x, batch.edge_index), batch.batch)

    def draw(model):
        torch.rand(3)

    same = ox.Variant("<b>$a/b$", change_model=draw)
    result = compared(Lazy, variants=[same], seeds=3, batch_size=5)
    runs = runs_of(result)
    assert runs[same.name] == runs["plain"] != runs["plain"][::-1]
    assert rows_of(result)[same.name]["verdict"] == "no clear difference"
    page = result._repr_html_()
    assert ("<td>&lt;b&gt;$a/b$</td>" in page, "image/png;base64,iVBOR" in page) == (True, True)


def test_two_of_pygs_sequentials_built_from_one_seed_run_their_own_layers():
    class Stack(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            convs = [(GCNConv(2, 2), "x, edge_index -> x") for _ in range(layers)]
            self.atoms, self.convs = torch.nn.Embedding(8, 2), Sequential("x, edge_index", convs)

        def forward(self, batch):
            return global_mean_pool(self.convs(self.atoms(batch.x), batch.edge_index), batch.batch)

    runs = runs_of(
        compared(lambda: Stack(1), variants=[ox.Variant("deeper", make_model=lambda: Stack(2))])
    )
    assert runs["deeper"] != runs["plain"]


def test_fa_takes_the_last_call_of_tied_weights():
    apart = Net()
    apart.convs[1].load_state_dict(apart.convs[0].state_dict())
    tied = copy.deepcopy(apart)
    tied.convs[1] = tied.convs[0]
    expected = ox.fully_adjacent(apart, "convs.1")(BATCH)
    torch.testing.assert_close(changed_model("fa", tied, BATCH.clone)(BATCH), expected)


def test_nodes_that_a_transform_adds_are_not_scored():
    graphs, counts = paths(label=lambda number, graph: graph.x % 2), []

    def metric(out, y):
        counts.append((len(out), len(y)))
        return 0.0

    variant = ox.Variant("one more", transform=VirtualNode())
    compared(lambda: Net(pools=False), graphs, variants=[variant], metric=metric)
    assert counts[:2] == counts[2:]


def one_way(graph):
    count = graph.num_edges // 2
    return graph.update(
        {"edge_index": graph.edge_index[:, :count], "edge_attr": graph.edge_attr[:count]}
    )


@pytest.mark.parametrize(
    ("variant", "graphs", "message"),
    [
        ("magic", None, "Choose from plain, fa"),
        ("gps", None, r"ox.Variant\('gps', make_model"),
        (ox.Variant("fa"), None, "is taken"),
        ("fosr", [*paths(19), one_way(paths(20)[19])], "fosr cannot apply.*symmetrize"),
        (ox.Variant("v", transform=lambda own: own.update({"y": 1 - own.y})), None, "the labels"),
        (ox.Variant("v", make_model=lambda: Net(pools=False)), None, "v cannot apply"),
    ],
)
def test_a_variant_that_cannot_apply_is_refused_before_training(variant, graphs, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        compared(graphs=graphs, variants=["fa", variant], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_that_diverges_is_reported_and_never_averaged():
    def poison(model):
        built.append(model)
        if len(built) == 3:  # After the trial step and seed 0.
            model.register_forward_hook(
                lambda own, _, out: out if own.training else out * torch.nan
            )

    built = []
    result = compared(variants=[ox.Variant("shaky", change_model=poison), "fa"], seeds=3)
    shaky, report = rows_of(result)["shaky"], result.to_dict()
    assert (shaky["verdict"], shaky["diverged_seeds"], report["ok"]) == ("diverged", [1], False)
    assert (shaky["test_accuracy"], shaky["difference"]) == (None, None)
    assert rows_of(result)["fa"]["verdict"] == "no clear difference"
    assert "shaky diverged" in str(result)
