"""PyG's layers with their options, and small models to hold them. Each takes five channels."""

import copy
import inspect
import itertools

import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox

from support import complete_edges, randomized, shuffled_batch

DEGREES = torch.tensor([1, 4, 3, 2])
SCALERS = ["identity", "amplification", "attenuation", "linear", "inverse_linear"]


def pna(aggregators=("mean", "min", "max", "std", "sum", "var"), **options):
    return pyg.PNAConv(5, 10, list(aggregators), SCALERS, DEGREES, **options)


def edge_conv(*after_linear, aggr="max"):
    return pyg.EdgeConv(nn.Sequential(nn.Linear(10, 6), *after_linear), aggr)


def mlp(*widths):
    return pyg.MLP(list(widths), act="tanh")


# By a name that starts with the class's. The first of each class is the one in the docs' table.
FAST = {
    "GCNConv": lambda: pyg.GCNConv(5, 6),
    "GCNConv improved": lambda: pyg.GCNConv(5, 6, improved=True),
    "GCNConv raw": lambda: pyg.GCNConv(5, 6, normalize=False, aggr="max"),
    "GCNConv reversed": lambda: pyg.GCNConv(5, 6, add_self_loops=False, flow="target_to_source"),
    "GCNConv var": lambda: pyg.GCNConv(5, 6, aggr="var", add_self_loops=False),
    "SGConv": lambda: pyg.SGConv(5, 6, K=2),
    "SGConv no loops": lambda: pyg.SGConv(5, 6, K=3, add_self_loops=False, aggr="mean"),
    "APPNP": lambda: pyg.APPNP(3, 0.2),
    "APPNP raw": lambda: pyg.APPNP(2, 0.4, normalize=False),
    "TAGConv": lambda: pyg.TAGConv(5, 6),
    "TAGConv raw": lambda: pyg.TAGConv(5, 6, K=2, normalize=False, bias=False),
    "ChebConv": lambda: pyg.ChebConv(5, 6, 4),
    "ChebConv rw": lambda: pyg.ChebConv(5, 6, 2, "rw", bias=False),
    "ChebConv raw": lambda: pyg.ChebConv(5, 6, 3, None),
    "SAGEConv": lambda: pyg.SAGEConv(5, 6),
    "SAGEConv multi": lambda: pyg.SAGEConv(5, 6, ["sum", "max", "std"], project=True),
    "SAGEConv projected multi": lambda: pyg.SAGEConv(
        5,
        6,
        ["mean", "softmax"],
        aggr_kwargs={"mode": "proj", "mode_kwargs": {"in_channels": 5, "out_channels": 7}},
    ),
    "GraphConv": lambda: pyg.GraphConv(5, 6),
    "GraphConv reversed": lambda: pyg.GraphConv(5, 6, "max", flow="target_to_source"),
    "GINConv": lambda: pyg.GINConv(mlp(5, 7, 6), eps=0.2, train_eps=True),
    "GINEConv": lambda: pyg.GINEConv(mlp(5, 7, 6), edge_dim=3),
    "GINEConv plain": lambda: pyg.GINEConv(nn.Linear(5, 6), aggr="mean"),
    "GatedGraphConv": lambda: pyg.GatedGraphConv(6, 2),
    "GENConv": lambda: pyg.GENConv(5, 6),
    "GENConv learned": lambda: pyg.GENConv(
        5, 6, t=2.0, learn_t=True, msg_norm=True, learn_msg_scale=True, edge_dim=3, bias=True
    ),
    "GENConv semi_grad": lambda: pyg.GENConv(5, 5, "softmax_sg", norm="layer"),
    "GENConv power": lambda: pyg.GENConv(5, 6, "power", p=2.0, learn_p=True),
    "GENConv multi": lambda: pyg.GENConv(5, 6, ["mean", "max"]),
    "RGCNConv": lambda: pyg.RGCNConv(5, 6, 3),
    "RGCNConv bases": lambda: pyg.RGCNConv(5, 6, 3, num_bases=2, aggr="max", root_weight=False),
    "RGCNConv blocks": lambda: pyg.RGCNConv(5, 10, 3, num_blocks=5, aggr="add", bias=False),
    "FastRGCNConv": lambda: pyg.FastRGCNConv(5, 6, 3),
    "FiLMConv": lambda: pyg.FiLMConv(5, 6),
    "FiLMConv relations": lambda: pyg.FiLMConv(5, 6, 3, act=nn.GELU()),
    "FiLMConv network": lambda: pyg.FiLMConv(5, 6, 3, mlp(5, 4, 12), None, "add"),
    "FiLMConv max": lambda: pyg.FiLMConv(5, 6, 3, act=nn.PReLU(), aggr="max"),
    "GATConv": lambda: pyg.GATConv(5, 3, 2),
    "GATConv features": lambda: pyg.GATConv(5, 3, 2, edge_dim=3),
    "GATConv mean": lambda: pyg.GATConv(5, 6, aggr="mean", add_self_loops=False),
    "GATv2Conv": lambda: pyg.GATv2Conv(5, 3, 2),
    "GATv2Conv features": lambda: pyg.GATv2Conv(5, 3, 2, edge_dim=3, share_weights=True),
    "TransformerConv": lambda: pyg.TransformerConv(5, 3, 2),
    "TransformerConv features": lambda: pyg.TransformerConv(5, 3, 2, edge_dim=3, aggr="mean"),
    "EdgeConv": lambda: edge_conv(nn.ReLU()),
    "EdgeConv linear": lambda: pyg.EdgeConv(nn.Linear(10, 6), "sum"),
    "EdgeConv min": lambda: edge_conv(nn.Sigmoid(), aggr="min"),
    "EdgeConv mean": lambda: edge_conv(nn.LeakyReLU(0.3), aggr="mean"),
    "EdgeConv falling": lambda: edge_conv(nn.SiLU()),
    "EdgeConv deep": lambda: edge_conv(nn.LayerNorm(6), nn.ELU(0.5), nn.Linear(6, 6)),
    "EdgeConv MLP": lambda: pyg.EdgeConv(
        pyg.MLP([10, 7, 6], norm=None), ["mean", "variance_preserving"]
    ),
    "PNAConv": pna,
    "PNAConv towers": lambda: pna(towers=5, divide_input=True, edge_dim=3, train_norm=True),
    "PNAConv deep": lambda: pna(towers=2, pre_layers=2, post_layers=2, act="tanh"),
    "PNAConv softmax": lambda: pna(["softmax", "mul"]),
    "ResGatedGraphConv": lambda: pyg.ResGatedGraphConv(5, 6),
    "ResGatedGraphConv mean": lambda: pyg.ResGatedGraphConv(5, 6, edge_dim=3, aggr="mean"),
    "ResGatedGraphConv max": lambda: pyg.ResGatedGraphConv(5, 6, aggr="max"),
    "ResGatedGraphConv features": lambda: pyg.ResGatedGraphConv(
        5, 6, nn.Tanh(), 3, root_weight=False, aggr="mean"
    ),
}

# Known classes with options that send some or all calls to explicit edges.
PARTLY_FAST = {
    "SAGEConv median": lambda: pyg.SAGEConv(5, 6, "median"),
    "SAGEConv reversed": lambda: pyg.SAGEConv(5, 6, project=True, flow="target_to_source"),
    "GATConv reversed": lambda: pyg.GATConv(5, 6, flow="target_to_source"),
    "GATConv max": lambda: pyg.GATConv(5, 6, aggr="max"),
    "GATConv filled": lambda: pyg.GATConv(5, 6, edge_dim=3, fill_value=2.0),
    "GCNConv improved max": lambda: pyg.GCNConv(5, 6, improved=True, aggr="max"),
    "EdgeConv BatchNorm": lambda: pyg.EdgeConv(mlp(10, 7, 6)),
}

# The other classes whose constructor needs more than (5, 6).
_ARGUMENTS = {
    "SimpleConv": (),
    "AGNNConv": (),
    "LGConv": (),
    "WLConv": (),
    "WLConvContinuous": (),
    "PointNetConv": (),
    "PPFConv": (),
    "SSGConv": (5, 6, 0.1, 2),
    "RGATConv": (5, 6, 3),
    "SignedConv": (5, 6, True),
    "DNAConv": (5,),
    "GMMConv": (5, 6, 3, 2),
    "SplineConv": (5, 6, 3, 2),
    "NNConv": (5, 6, nn.Linear(3, 30)),
    "CGConv": (5, 3, "add", True),
    "DynamicEdgeConv": (nn.Linear(10, 6), 2),
    "GravNetConv": (5, 6, 2, 2, 2),
    "XConv": (5, 6, 3, 2),
    "GCN2Conv": (5, 0.1),
    "PANConv": (5, 6, 2),
    "FAConv": (5,),
    "EGConv": (5, 8),
    "PDNConv": (5, 6, 3, 4),
    "GeneralConv": (5, 6, 3),
    "HEATConv": (5, 6, 2, 3, 2, 3, 2),
    "HGTConv": (5, 6, (["a"], [("a", "to", "a")])),
    "HANConv": (5, 6, (["a"], [("a", "to", "a")])),
    "HeteroConv": ({("a", "to", "a"): pyg.SAGEConv(5, 6)},),
    "PointGNNConv": (nn.Linear(5, 3), nn.Linear(8, 5), nn.Linear(5, 5)),
    "GPSConv": (5, pyg.SAGEConv(5, 5)),
    "AntiSymmetricConv": (5,),
    "DirGNNConv": (pyg.SAGEConv(5, 6),),
    "FusedGATConv": (5, 6, 1, True, 0.2, 0.0, False),
    "CuGraphRGCNConv": (5, 6, 3),
}
ALL_CLASSES = [name for name in pyg.conv.__all__ if name != "MessagePassing"]


def make_default(name):
    """Raises ImportError for a class that needs another library."""
    if name in FAST:
        return FAST[name]()
    return getattr(pyg.conv, name)(*copy.deepcopy(_ARGUMENTS.get(name, (5, 6))))


def edge_inputs(conv, count, device="cpu"):
    """Random values for each per-edge argument that the layer can use."""
    taken, name = inspect.signature(conv.forward).parameters, type(conv).__name__
    inputs = {}
    if "edge_weight" in taken and name != "FAConv":
        inputs["edge_weight"] = torch.rand(count, dtype=torch.float64) + 0.5
    widths = [getattr(conv, key, None) for key in ("edge_dim", "in_edge_channels", "dim")]
    if name == "GINEConv":
        inputs["edge_attr"] = torch.rand(count, 5 if conv.lin is None else 3).double()
    elif (
        3 in widths or name in ("NNConv", "HEATConv") or getattr(conv, "lin_edge", None) is not None
    ):
        inputs["edge_attr"] = torch.rand(count, 3).double()
    if "edge_type" in taken:
        inputs["edge_type"] = torch.randint(getattr(conv, "num_relations", 3), (count,))
    return {key: value.to(device) for key, value in inputs.items()}


def node_inputs(conv, nodes, device="cpu"):
    shapes = {"x_0": 5, "pos": 3, "normal": 3}
    taken = inspect.signature(conv.forward).parameters
    inputs = {key: torch.randn(nodes, shapes[key]).double() for key in shapes if key in taken}
    if "node_type" in taken:
        inputs["node_type"] = torch.randint(2, (nodes,))
    return {key: value.to(device) for key, value in inputs.items()}


def values_of_pairs(inputs, count, edge_weight=1.0, edge_attr=0.0, edge_type=0):
    """What the docs promise for `count` pairs, in place of each of `inputs`."""
    values = {"edge_weight": edge_weight, "edge_attr": edge_attr, "edge_type": edge_type}
    return {
        name: torch.as_tensor(values[name], dtype=real.dtype, device=real.device)
        .expand(count, *real.shape[1:])
        .contiguous()
        for name, real in inputs.items()
    }


class Weighed(pyg.aggr.Aggregation):
    """The rule for a layer without `edge_weight`. Its calls take the `weights` in turn."""

    def __init__(self, names, weights):
        super().__init__()
        self.names, self.weights = names, itertools.cycle(weights)

    def forward(self, x, index, ptr, dim_size, dim):
        weight = next(self.weights)[:, None]

        def reduced(rows, name):
            return self.reduce(rows, index, None, dim_size, 0, name)

        total, summed = reduced(weight, "sum"), reduced(weight * x, "sum")
        linear = {"sum": summed, "add": summed, "mean": summed / total.where(total > 0, 1)}
        return torch.cat([linear[n] if n in linear else reduced(x, n) for n in self.names], 1)


class Holder(nn.Module):
    """A model of one layer."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index, others=None):
        return self.conv(x, edge_index=edge_index, **(others or {}))


class Chain(nn.Module):
    """Runs its layers in the given order, and never hears of `batch`."""

    def __init__(self, *layers, order=None):
        super().__init__()
        self.convs = nn.ModuleList(layers or [pyg.GraphConv(5, 5), pyg.GraphConv(5, 5)])
        self.order = order or range(len(self.convs))

    def forward(self, x, edge_index):
        for place in self.order:
            x = self.convs[place](x, edge_index).tanh()
        return x


def in_all_steps(model):
    """By default, a lone layer of several steps is refused."""
    return ox.fully_adjacent(model, steps="all")


def edges_within(batch, count=20):
    """Random edges, of which none joins two graphs."""
    pairs = complete_edges(batch)
    return pairs[:, torch.randint(pairs.size(1), (count,))]


def problem(sizes=(4, 1, 6), device="cpu"):
    batch = shuffled_batch(sizes)
    tensors = torch.randn(len(batch), 5).double(), edges_within(batch), batch
    return [tensor.to(device) for tensor in tensors]


def with_explicit_edges(model, batch, places=(-1,), self_pairs=True):
    model, edges = copy.deepcopy(model), complete_edges(batch, self_pairs)
    for place in places:
        model.convs[place].register_forward_pre_hook(lambda _, args: (args[0], edges))
    return model


def _stock(kind, **fixed):
    return lambda layers=3, **options: kind(5, 8, layers, **fixed, **options)


STOCK = {
    "GCN": _stock(pyg.GCN),
    "GIN": _stock(pyg.GIN),
    "GAT": _stock(pyg.GAT, heads=2),
    "GraphSAGE": _stock(pyg.GraphSAGE),
    "PNA": _stock(pyg.PNA, aggregators=["mean", "max", "std"], scalers=SCALERS[:3], deg=DEGREES),
    "EdgeCNN": _stock(pyg.EdgeCNN),
}


def twins(model, device="cpu"):
    plain = randomized(model).to(device)
    return ox.accelerate(copy.deepcopy(plain)), plain


def ran_fast(model):
    """Whether the model has a changed layer, and the latest call of each took its fast form."""
    text = ox.explain(model)
    slow = ("explicit edges", "its own forward", "its own code", "left alone", "No layer")
    routes = [line for line in text.splitlines() if "has not run" not in line]
    has_run = any("cost" in line for line in routes)
    return has_run and not any(word in line for word in slow for line in routes)


class Mean(pyg.MessagePassing):
    """A user's layer without weights."""

    def __init__(self):
        super().__init__("mean")

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)


def assert_autocast_is_as_accurate(ours, theirs, run_ours, run_theirs, x):
    """In bfloat16, the output and all gradients err at most thrice as much as PyG's own do."""

    def results(module, run, dtype):
        module, leaf = module.to(dtype), x.detach().to(dtype).requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=dtype != torch.float64):
            out = run(module, leaf)
        upstream = torch.linspace(-1, 2, out.numel(), device=x.device).sin().view(out.shape)
        leaves = [leaf, *module.parameters()]
        grads = torch.autograd.grad(out, leaves, upstream.to(out.dtype), materialize_grads=True)
        weights = torch.cat([grad.flatten() for grad in grads[1:]] or [grads[0].flatten()])
        return out.detach(), grads[0], weights

    exact = results(copy.deepcopy(theirs), run_theirs, torch.float64)
    found, plain = (
        results(ours, run_ours, torch.float32),
        results(theirs, run_theirs, torch.float32),
    )
    assert found[0].dtype == plain[0].dtype
    for own, peer, right in zip(found, plain, exact, strict=True):
        floor = torch.finfo(torch.bfloat16).eps * right.norm()
        bound = 3 * torch.maximum((peer - right).norm(), floor)
        assert (own - right).norm() <= bound
        assert bound < right.norm(), "or a result of zeros would pass"
