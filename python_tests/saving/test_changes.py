"""`load` gives a fresh model the changes of the saved one, and refuses a model with others."""

import copy
import io
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from dense_layers import DiffPoolConv
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import oversquash_ext as ox

from pyg_support import Chain, problem, with_explicit_edges
from support import assert_equal, complete_edges, randomized

close = torch.testing.assert_close


def by_save(model):
    ox.save(model, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def by_torch(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.fixture(params=[by_save, by_torch])
def saved(request):
    return request.param


def chain(*layers, **options):
    return randomized(Chain(*layers, **options))


def assert_is_refused(model, file, message, error=ValueError):
    weights, changes = copy.deepcopy(model.state_dict()), ox.explain(model)
    with pytest.raises(error, match=message):
        ox.load(model, file)
    close(model.state_dict(), weights, rtol=0, atol=0)
    assert ox.explain(model) == changes


def test_a_fresh_model_predicts_as_pyg_does_on_all_pairs(saved, device):
    plain, (x, edges, batch) = chain().to(device), problem(device=device)
    file = saved(ox.accelerate(ox.fully_adjacent(copy.deepcopy(plain))))
    fresh = chain().to(device)
    assert ox.load(fresh, file) is fresh
    close(fresh(x, edges, batch=batch), with_explicit_edges(plain, batch)(x, edges))
    assert "convs.0 (GraphConv): accelerated" in ox.explain(fresh)
    assert_equal(ox.restore(fresh)(x, edges), plain(x, edges))


class Weighing(pyg.MessagePassing):
    """Its result shows every option."""

    def __init__(self):
        super().__init__()
        self.lin, self.types = nn.Linear(5, 5), nn.Embedding(3, 5)

    def forward(self, x, edge_index, edge_weight, edge_attr, edge_type):
        per_edge = edge_attr + self.types(edge_type)
        return self.propagate(edge_index, x=self.lin(x), weight=edge_weight, per_edge=per_edge)

    def message(self, x_j, weight, per_edge):
        return weight[:, None] * (x_j + per_edge)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = Weighing(), Weighing()
        self.pair = nn.Parameter(torch.randn(5))
        randomized(self)

    def forward(self, x, edge_index):
        count = edge_index.size(1)
        others = x.new_ones(count), x.new_ones(count, 5), torch.ones(count, dtype=torch.long)
        return self.last(self.first(x, edge_index, *others).tanh(), edge_index, *others)


OPTIONS = {
    "layer": [None, "first", ["last", "first"]],
    "steps": [None, -1, [0]],
    "single_graph": [False, True],
    "check_batch": [True, False],
    "self_pairs": [True, False],
    "keep_edges": [False, True],
    "edge_weight": [None, 0.3, "mean"],
    "edge_attr": [None, 0.7, [0.1, 2, 3, 4, 5], torch.arange(5.0) / 7],
    "edge_type": [None, 2],
    "max_pairs": [5_000_000, 2**40],
}


@settings(max_examples=settings().max_examples // 3)
@given(
    options=st.fixed_dictionaries({name: st.sampled_from(own) for name, own in OPTIONS.items()}),
    write=st.sampled_from([by_save, by_torch]),
)
def test_any_options_come_back(options, write):
    options["edge_type"] = options["edge_type"] or (1 if options["keep_edges"] else None)
    model, (x, edges, batch) = ox.fully_adjacent(Twice(), **options), problem()
    again = ox.load(Twice(), write(ox.load(Twice(), write(model))))
    alike = ox.load(ox.fully_adjacent(Twice(), **options), write(again))
    for other in (again, alike):
        assert_equal(other(x, edges, batch=batch), model(x, edges, batch=batch))


@pytest.mark.parametrize("name", OPTIONS)
def test_another_option_is_named(saved, name):
    values = OPTIONS[name]
    for there, here in zip(values, [*values[1:], values[0]], strict=True):
        file = saved(ox.fully_adjacent(Twice(), **{name: there}))
        model = ox.fully_adjacent(Twice(), **{name: here})
        assert_is_refused(model, file, f"was saved with {name}=.*, and has {name}=.* here")


def test_the_same_change_in_other_words_and_accelerate_are_no_difference(saved):
    model, (x, edges, batch) = ox.fully_adjacent(chain()), problem()
    alike = ox.fully_adjacent(chain(), "convs.1", steps="all")
    for other in (alike, ox.accelerate(chain())):
        close(ox.load(other, saved(model))(x, edges, batch=batch), model(x, edges, batch=batch))


def test_a_model_that_was_saved_unchanged():
    model, (x, edges, _) = ox.restore(ox.accelerate(ox.fully_adjacent(chain()))), problem()
    assert_equal(ox.load(fresh := chain(), by_save(model))(x, edges), model(x, edges))
    assert ox.explain(fresh) == "No layer of this model is changed."
    assert_is_refused(ox.fully_adjacent(chain()), by_save(model), "convs.1.* was saved without")


def test_the_layer_that_an_example_found(saved):
    plain, (x, edges, batch) = chain(order=[1, 0]), problem()
    file = saved(ox.fully_adjacent(copy.deepcopy(plain), example=(x, edges)))
    expected = with_explicit_edges(plain, batch, [0])(x, edges)
    close(ox.load(chain(order=[1, 0]), file)(x, edges, batch=batch), expected)


def test_a_layer_that_was_taken_to_be_last_is_still_watched(saved):
    model, (x, edges, batch) = (
        ox.load(chain(order=[1, 0]), saved(ox.fully_adjacent(chain()))),
        problem(),
    )
    with pytest.raises(ValueError, match="ran after it"):
        model(x, edges, batch=batch)


def test_tied_weights_and_the_steps_that_an_example_counted(saved):
    def make():
        return chain(*[pyg.GraphConv(5, 5)] * 2, order=[0, 1, 0])

    plain, (x, edges, batch) = make(), problem()
    file = saved(ox.fully_adjacent(copy.deepcopy(plain), steps=-1, example=(x, edges)))
    model, conv = ox.load(make(), file), plain.convs[0]
    expected = conv(conv(conv(x, edges).tanh(), edges).tanh(), complete_edges(batch)).tanh()
    close(torch.func.vmap(lambda x: model(x, edges, batch=batch))(x[None])[0], expected)
    close(model(x, edges, batch=batch), expected)


class Outer(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.alias = encoder, encoder
        self.pair = nn.Parameter(torch.randn(5).double())

    def forward(self, x, edge_index, batch):
        return self.encoder(x, edge_index, batch=batch)


@pytest.mark.parametrize("holder", ["", "encoder"])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_changed_part_whose_pairs_have_learned_features(saved, holder, is_changed):
    def changed(model):
        ox.accelerate(ox.fully_adjacent(model.encoder, edge_attr=model.get_submodule(holder).pair))
        return model

    model, fresh, inputs = changed(Outer(Twice())), Outer(Twice()), problem()
    ox.load(changed(fresh) if is_changed else fresh, saved(model))
    for own in (model, fresh):
        own(*inputs).square().sum().backward()
    assert model.get_submodule(holder).pair.grad.any()
    assert_equal(fresh.get_submodule(holder).pair.grad, model.get_submodule(holder).pair.grad)


def test_a_part_of_a_changed_model_is_refused():
    model = ox.fully_adjacent(Outer(chain()))
    with pytest.raises(ValueError, match=r"'convs\.1' was made .* part of a larger model"):
        by_save(model.encoder)
    assert_is_refused(chain(), by_torch(model.encoder), "part of a larger model")
    assert_is_refused(model.encoder, by_save(chain()), "part of a larger model")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = pyg.SAGEConv((-1, -1), 5), pyg.SAGEConv((-1, -1), 5)

    def forward(self, x, edge_index):
        return self.last(self.first(x, edge_index), edge_index)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_node_types_and_lazy_weights(saved, copied):
    types = [("a", "to", "b"), ("b", "to", "a")]
    x, batch = {own: torch.randn(4, 3) for own in "ab"}, dict.fromkeys("ab", torch.arange(4) // 2)
    edges = dict.fromkeys(types, torch.tensor([[0, 2], [1, 3]]))
    model, fresh = (pyg.to_hetero(Encoder(), (["a", "b"], types)) for _ in range(2))
    with pytest.raises(ValueError, match=r"no shape yet\. Call the model once"):
        by_save(model)
    model(x, edges)
    model = copied(ox.fully_adjacent(model))
    (short := model.state_dict()).popitem()
    with pytest.raises(RuntimeError, match="Missing key"):
        ox.load(fresh, short)
    assert nn.parameter.is_lazy(next(fresh.parameters()))
    close(
        ox.load(fresh, saved(model))(x, edges, batch_dict=batch), model(x, edges, batch_dict=batch)
    )


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = DiffPoolConv(5, 6), DiffPoolConv(6, 6)

    def forward(self, x, adj):
        return self.last(self.first(x, adj), adj)


def test_a_padded_model(saved):
    model, x, adj = ox.fully_adjacent(Padded()), torch.randn(2, 3, 5), torch.eye(3).repeat(2, 1, 1)
    mask = torch.tensor([[True, True, True], [True, True, False]])
    assert_equal(ox.load(Padded(), saved(model))(x, adj, mask=mask), model(x, adj, mask=mask))


def test_wrappers_must_agree(saved):
    def make(wrap=ox.nn.FullyAdjacent, **options):
        return randomized(nn.ModuleDict({"last": wrap(pyg.GCNConv(5, 5), **options)}))

    model, bare, (x, _, batch) = make(edge_weight=2), make(lambda conv: conv), problem()
    assert_equal(ox.load(make(edge_weight=2), saved(model)).last(x, batch), model.last(x, batch))
    assert_is_refused(make(), saved(model), "'last' was saved with edge_weight=2.0, and has")
    assert_is_refused(bare, saved(model), "'last' was saved as a FullyAdjacent, and is none")
    assert_is_refused(bare.last, saved(model.last), "the model was saved as a FullyAdjacent")
    assert_is_refused(model, by_save(bare), "'last' is a FullyAdjacent here")


def test_another_architecture_stays_as_it_was(saved):
    model = ox.accelerate(ox.fully_adjacent(chain()))
    wider = chain(pyg.GraphConv(5, 5), pyg.GraphConv(5, 9))
    assert_is_refused(wider, saved(model), "size mismatch", RuntimeError)
    assert_is_refused(chain(pyg.GraphConv(5, 5)), saved(model), r"had FA in \['convs.1'\]")
    assert_is_refused(nn.Linear(5, 5), saved(model), "holds no graph layer")


@pytest.mark.usefixtures("process_group")
def test_compiled_and_parallel_wrappers_leave_no_trace(saved):
    def compiled(model):
        return torch.compile(model, backend="eager")

    def with_compiled_layer(model):
        model.convs[0] = compiled(model.convs[0])
        return model

    parallel = nn.parallel.DistributedDataParallel
    wraps = [compiled, parallel, lambda own: compiled(nn.DataParallel(own)), with_compiled_layer]
    model, (x, edges, batch) = ox.fully_adjacent(chain()), problem()
    expected = model(x, edges, batch=batch)
    for wrap in wraps:
        file = saved(wrap(copy.deepcopy(model)))
        assert_equal(ox.load(chain(), file)(x, edges, batch=batch), expected)
        fresh = ox.load(wrap(chain()), saved(model))
        with torch.compiler.set_stance("force_eager"):
            assert_equal(fresh(x, edges, batch=batch), expected)
    changed_outside = ox.fully_adjacent(nn.DataParallel(chain()))
    assert "convs.1 (GraphConv): fully" in ox.explain(ox.load(chain(), saved(changed_outside)))
