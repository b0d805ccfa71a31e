"""A transform extends the attributes that belong to the edges, and never guesses which do."""

import pickle

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from oversquash_ext.rewiring import SDRF, Expander, FoSR

from topology_support import tensors

# As many edges as nodes, so that no length tells the two apart.
PATH = tensors(nx.path_graph(4))[0]
SIX = torch.arange(1.0, 7)
each_transform = pytest.mark.parametrize("transform", [FoSR, SDRF, Expander])


def six_of_each(**attributes):
    return Data(edge_index=PATH, num_nodes=6, **attributes)


def padded(values, result, fill=0):
    assert result.edge_index.size(1) > 6
    return [*values, *[fill] * (result.edge_index.size(1) - 6)]


@each_transform
def test_by_default_the_names_decide(transform):
    others = dict.fromkeys(["x", "pos", "z", "node_age", "edge_label", "edge_label_time"], SIX)
    others |= {"edge_label_index": PATH, "edge_index_2": PATH, "edge_attr_2": SIX}
    others |= {"neg_edge_index": PATH, "neg_edge_weight": SIX, "adj": torch.eye(6).to_sparse()}
    others |= {"y": torch.ones(1), "name": "sixsix", "edge_scale": torch.tensor(2), "num_edges": 6}
    data = six_of_each(edge_attr=SIX, edge_weight=SIX, train_edge_mask=SIX > 0, **others)
    result = transform(2)(data)
    assert result.edge_attr.tolist() == padded(SIX, result)
    assert result.edge_weight.tolist() == padded(SIX, result, 1)
    assert result.train_edge_mask.tolist() == padded([True] * 6, result, False)
    assert [name for name in others if result[name] is not data[name]] == []
    assert len(data.edge_attr) == 6


@each_transform
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("descriptor", SIX),
        ("y", SIX),
        ("knowledge", SIX.numpy()),
        ("tokens", list("abcdef")),
        ("extras", {"length": SIX}),
        ("edges_of_node", SIX),
        ("rev_edge_index", torch.arange(6)),
    ],
)
def test_any_other_that_might_belong_to_the_edges_is_refused(transform, name, value):
    data = six_of_each(edge_attr=SIX, **{name: value})
    with pytest.raises(ValueError, match=rf"data.{name} .*edge_attrs=\['edge_attr', '{name}'\]"):
        transform(2)(data)
    assert transform(2, edge_attrs=["edge_attr"])(data)[name] is data[name]


def test_a_graphs_attribute_with_the_length_of_its_edges():
    data = Data(torch.ones(4, 1), tensors(nx.path_graph(4))[0], descriptor=SIX)
    with pytest.raises(ValueError, match="edge_attrs"):
        FoSR(1)(data)
    assert FoSR(1, edge_attrs=[])(data).descriptor is SIX


def test_a_subclass_may_say_that_an_attribute_is_the_whole_graphs():
    class Stacked(Data):
        def __cat_dim__(self, key, *arguments):
            return None if key == "edge_histogram" else super().__cat_dim__(key, *arguments)

    assert FoSR(1)(Stacked(SIX, PATH, edge_histogram=SIX)).edge_histogram is SIX


@each_transform
def test_the_named_attributes_and_no_others_are_extended(transform):
    named = {"y": SIX, "edge_label": SIX, "hop_index": PATH, "lengths": SIX.numpy()}
    named |= {"kinds": np.array([*"abcdef"]), "edge_weight": [2.0] * 6, "words": (*"abcdef",)}
    names = [*named, "edge_index", "edge_type"]
    result = transform(2, edge_attrs=names)(six_of_each(edge_histogram=SIX, **named))
    for name in ("y", "edge_label", "lengths"):
        assert result[name].tolist() == padded(SIX, result)
        assert result[name].dtype == named[name].dtype
    assert result.hop_index.tolist() == [padded(row, result) for row in PATH]
    assert result.kinds.tolist() == padded("abcdef", result, "")
    assert result.edge_weight == padded([2] * 6, result, 1)
    assert result.words == tuple(padded("abcdef", result, None))
    assert result.edge_histogram is SIX


def test_a_removed_edge_takes_its_rows_along():
    edge_index, nodes = tensors(nx.barbell_graph(6, 0))
    ends = edge_index.T + 1
    data = Data(edge_index=edge_index, num_nodes=nodes, edge_label=ends)
    data.update({"edge_array": ends.numpy(), "edge_list": ends.tolist()})
    with pytest.raises(ValueError, match=r"data.edge_label .*edge_attrs"):
        SDRF(3, remove_above=0.5)(data)
    names = ["edge_label", "edge_array", "edge_list"]
    result = SDRF(3, remove_above=0.5, edge_attrs=names)(data)
    kept = (result.edge_index.T[result.edge_type == 0] + 1).tolist()
    assert len(kept) < len(ends)
    for name in names:
        assert len(result[name]) == result.num_edges
        assert torch.as_tensor(result[name][: len(kept)]).tolist() == kept


def test_a_graph_without_edges():
    result = FoSR(1)(Data(torch.ones(3, 1), PATH[:, :0], torch.ones(0, 4)))
    assert result.edge_attr.tolist() == [[0] * 4] * 2


@pytest.mark.parametrize(
    ("attributes", "names", "message"),
    [
        ({}, ["length"], "edge_attrs names 'length', which the data does not have"),
        ({"length": SIX[:3]}, ["length"], "data.length has 3 rows, but there are 6 .* edge_attrs"),
        ({"length": 6}, ["length"], "data.length has no rows.* edge_attrs"),
        ({"edge_attr": SIX[:3]}, None, "data.edge_attr has 3 rows.* edge_attrs"),
    ],
)
def test_an_attribute_that_is_missing_or_has_another_length(attributes, names, message):
    with pytest.raises(ValueError, match=message):
        FoSR(edge_attrs=names)(six_of_each(**attributes))


@pytest.mark.parametrize("names", ["edge_attr", [1], True])
def test_edge_attrs_is_a_list_of_names(names):
    with pytest.raises(TypeError, match="edge_attrs must be a list of names"):
        FoSR(edge_attrs=names)


@each_transform
def test_the_repr_tells_pre_transforms_apart(transform):
    assert len({repr(transform(edge_attrs=names)) for names in (None, [], ["a"], ["b"])}) == 4
    same = [transform(edge_attrs=names) for names in (["b", "a", "b"], {"a", "b"}, iter("ab"))]
    same.append(pickle.loads(pickle.dumps(same[0])))
    assert len({*same}) == len({*map(repr, same)}) == 1
