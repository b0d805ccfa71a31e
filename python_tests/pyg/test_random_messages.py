"""Layers written at random from a grammar of ops, against the same code on listed edges.

A failure prints the layer. OVERSQUASH_RANDOM_MESSAGES sets the number of seeds.
"""

import copy
import linecache
import os
import random
from typing import NamedTuple

import pytest
import torch

import oversquash_ext as ox

from support import randomized
from user_layers import Case, Model, explicit_pairs, tiny_problem
from user_layers.cases import taking

pytestmark = pytest.mark.usefixtures("always_lazy")

WIDTH, EDGE_WIDTH = 4, 3
VARIANTS = [{}, {"self_pairs": False}, {"keep_edges": True}]
VARIANTS += [{"self_pairs": False, "keep_edges": True}]
HEADER = """import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import utils


class Layer(nn.Module):
    def __init__(self, *_):
        super().__init__()"""
FORWARD = "\n    def forward(self, x, edge_index, pos, edge_attr, edge_weight, edge_type):"

ENDS = ["row", "col"]
LOOPS = {
    "remove": "edge_index, packed = utils.remove_self_loops(edge_index, packed)",
    "mask": "keep = edge_index[0] != edge_index[1]; "
    "edge_index, packed = edge_index[:, keep], packed[keep]",
    "add": "edge_index, packed = utils.add_self_loops(edge_index, packed, 0.5, n)",
    "remaining": "edge_index, packed = utils.add_remaining_self_loops(edge_index, packed, 0.5, n)",
}
UNPACKINGS = ["edge_index", "edge_index[0], edge_index[1]", "edge_index.unbind(0)"]
GATHERS = ["{x}[{i}]", "{x}.index_select(0, {i})", "torch.index_select({x}, 0, {i})", "{x}[{i}, :]"]
POINTWISE = [
    *("{}.relu()", "torch.tanh({})", "torch.sigmoid({})", "F.silu({})", "F.gelu({})", "-{}"),
    *("F.leaky_relu({}, 0.2)", "F.softplus({})", "F.elu({})", "{}.sin()", "{}.tanh().exp()"),
    *("{} * 0.7", "1.3 - {}", "{} / 3", "{}.tanh() ** 2", "{}.clamp(-0.83, 0.91)", "{}.clone()"),
    *("({}.square() + 1).rsqrt()", "torch.where({0} > 0.21, {0}, 0.1 * {0})", "{}.contiguous()"),
    *("{0} * ({0} < 0.77)", "F.dropout({}, 0.5, training=False)", "{}.to(x.dtype)"),
]
IN_PLACE = ["{}.relu_()", "{}.mul_(0.6)", "{} += 0.4", "F.leaky_relu({}, 0.1, inplace=True)"]
IN_PLACE += ["{}[:, 0] = 0.3", "{}[:, :1].mul_(2)"]
BINARY = ["{} + {}", "{} - {}", "{} * {}", "torch.add({}, {}, alpha=0.5)", "{}.sigmoid() * {}"]
BINARY += ["{} / (1 + {}.square())", "torch.mul({}, {})"]
TO_SCALAR = ["{}.sum(-1, keepdim=True)", "{}.mean(1).unsqueeze(1)", "{}.pow(2).sum(1).view(-1, 1)"]
TO_SCALAR += ["({} + 0.11).norm(dim=-1, keepdim=True)", "{}.logsumexp(1)[:, None]"]
TO_SCALAR += ["torch.einsum('ec,ec->e', {0}, {0}.cos()).unsqueeze(-1)"]
# These mix edges, or look at their order, so no rule can keep them symbolic.
UNKNOWN = ["{}.cumsum(0) / 9", "{}.flip(0)", "{}.roll(1, 0)", "{0} - {0}.mean(0)", "{}.softmax(0)"]
UNKNOWN += ["{0} * {0}.detach().tanh().mean().item()", "{0} + {0}[:1]"]
UNKNOWN += ["{} * torch.arange(len(row)).to(x).cos()[:, None]"]
ZEROS = ["x.new_zeros(n, {w})", "{m}.new_zeros((n, {m}.size(1)))"]
ZEROS += ["torch.zeros(n, {m}.shape[-1], dtype=x.dtype)"]
INDICES = ["{i}.view(-1, 1).expand_as({m})", "{i}.unsqueeze(-1).expand(-1, {w})"]
INDICES += ["{i}[:, None].repeat(1, {w})"]
ANY_REDUCTION = [
    "utils.scatter({m}, {i}, 0, n, '{how}')",
    "{zeros}.scatter_reduce(0, {index}, {m}, '{torch_how}', include_self=False)",
    "{zeros}.scatter_reduce_(0, {index}, {m}, reduce='{torch_how}', include_self=False)",
    "({zeros} + 0.23).scatter_reduce(0, {index}, {m}, '{torch_how}')",
]
SUMS = ["{zeros}.index_add_(0, {i}, {m})", "torch.index_add({zeros}, 0, {i}, {m}, alpha=0.5)"]
SUMS += ["{zeros}.scatter_add_(0, {index}, {m})", "torch.scatter_add({zeros}, 0, {index}, {m})"]
SUMS += ["{zeros}.index_put_(({i},), {m}, accumulate=True)"]
SUMS += ["x[:, :1].repeat(1, {w}).index_add_(0, {i}, {m})"]


class Value(NamedTuple):
    """A variable of shape [E, width]."""

    name: str
    width: int

    def __str__(self):
        return self.name


class Writer:
    """Writes a layer line by line. Each rule makes a per-edge value out of earlier ones."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.parts, self.lines, self.values = [], ["n = x.size(0)"], []
        self.has_types, self.gathers = True, []

    def source(self):
        self.edges()
        for _ in range(self.random.randint(1, 3)):
            self.leaf()
        rules, weights = zip(*self.RULES.items(), strict=True)
        for rule in self.random.choices(rules, weights, k=self.random.randint(0, 7)):
            rule(self, self.recent())
        messages = [self.values[-1], *(self.recent() for _ in range(self.pick([0, 0, 1, 2])))]
        self.lines.append(f"return ({', '.join(map(self.reduced, messages))},)")
        parts, lines = ([" " * 8 + line for line in own] for own in (self.parts, self.lines))
        return "\n".join([HEADER, *parts, FORWARD, *lines, ""])

    def edges(self):
        changes = self.pick([[]] * 10 + [[name] for name in LOOPS] + [["remove", "add"]])
        if changes:
            self.has_types = False
            self.lines.append("packed = torch.cat([edge_attr, edge_weight[:, None]], 1)")
            self.lines += [LOOPS[name] for name in changes]
            self.lines.append("edge_attr, edge_weight = packed[:, :-1], packed[:, -1]")
        self.lines.append(f"row, col = {self.pick(UNPACKINGS)}")

    def assign(self, code):
        self.lines.append(f"v{len(self.lines)} = {code}")
        return f"v{len(self.lines) - 1}"

    def new(self, code, width):
        self.values.append(Value(self.assign(code), width))
        return self.values[-1]

    def part(self, code):
        self.parts.append(f"self.p{len(self.parts)} = {code}")
        return f"self.p{len(self.parts) - 1}"

    def parameter(self, *shape):
        return self.part(f"nn.Parameter(0.5 * torch.randn{shape})")

    def recent(self):
        return self.pick([self.values[-1], self.pick(self.values)])

    def gathered(self, nodes, width, end=None):
        return self.new(self.pick(GATHERS).format(x=nodes, i=end or self.pick(ENDS)), width)

    def of_width(self, value, width):
        return value if value.width == width else self.linear(value, width)

    def partner(self, value):
        """A new or shared value that broadcasts against `value`."""
        other = self.leaf() if self.random.random() < 0.6 else self.pick(self.values)
        return other if other.width == 1 else self.of_width(other, value.width)

    def leaf(self, _=None):
        kind = self.pick(["x"] * 5 + ["mapped", "difference", "attr", "attr", "scalar", "other"])
        if kind == "x":
            self.gathers.append(self.gathered("x", WIDTH))
            return self.gathers[-1]
        if kind == "mapped":
            return self.gathered(self.assign(f"{self.part(f'nn.Linear({WIDTH}, 6)')}(x)"), 6)
        if kind == "difference":
            nodes, width = self.pick([("x", WIDTH), ("pos", 3)])
            ends = [self.gathered(nodes, width, end) for end in ENDS]
            return self.new("{} - {}".format(*ends), width)
        if kind == "attr":
            return self.new("edge_attr", EDGE_WIDTH)
        if kind == "scalar":
            d = self.assign(f"(utils.degree({self.pick(ENDS)}, n, x.dtype) + 1).rsqrt()")
            code = self.pick(["edge_weight", f"({d}[row] * {d}[col])", f"{d}[col]"])
            return self.new(f"{code}.view(-1, 1)", 1)
        if self.has_types and self.random.random() < 0.6:
            return self.new(f"{self.part('nn.Embedding(4, 4)')}(edge_type)", 4)
        constants = ["x.new_ones(row.size(0), 2)", "torch.ones(edge_index.size(1), 2).to(x)"]
        return self.new(self.pick([*constants, f"{self.parameter(1, 2)}.expand(len(row), -1)"]), 2)

    def pointwise(self, value):
        self.new(self.pick(POINTWISE).format(value), value.width)

    def in_place(self, value):
        """On a fresh result, since autograd may have saved `value`. An alias sees the change."""
        other = self.partner(value)
        fresh = self.new(f"{value} * 1.1", value.width)
        self.new(self.pick(["{}", "{}.view(-1, {})"]).format(fresh, fresh.width), fresh.width)
        self.lines.append(self.pick([*IN_PLACE, f"{{}} += {other}"]).format(fresh))

    def stale(self, _):
        """The nodes change after their gather."""
        nodes = self.assign("x + 0.5")
        self.gathered(nodes, WIDTH)
        self.lines.append(f"{nodes}.mul_(-2)")

    def binary(self, value):
        operands = self.random.sample([value, self.partner(value)], 2)
        self.new(self.pick(BINARY).format(*operands), value.width)

    def constant(self, value):
        shape = self.pick([(1,), (value.width,), (1, value.width)])
        self.new(self.pick(BINARY).format(value, self.parameter(*shape)), value.width)

    def linear(self, value, width=None):
        width = width or self.pick([1, 2, 4, 4, 6])
        if self.random.random() < 0.25:
            return self.new(f"{value} @ {self.parameter(value.width, width)}", width)
        module = self.part(f"nn.Linear({value.width}, {width}, bias={self.pick([True, False])})")
        return self.new(f"{module}({value})", width)

    def cat(self, value):
        others = [self.pick([self.leaf, self.recent])() for _ in range(self.pick([1, 2]))]
        parts = self.random.sample([value, *others], len(others) + 1)
        code = f"torch.cat([{', '.join(map(str, parts))}], dim={self.pick([1, -1])})"
        joined = self.new(code, sum(part.width for part in parts))
        if self.random.random() < 0.7:
            self.linear(joined)

    def stack(self, value):
        other = self.of_width(self.leaf(), value.width)
        ending, times = self.pick([("sum(1)", 1), ("mean(dim=1)", 1), ("flatten(1)", 2)])
        self.new(f"torch.stack([{value}, {other}], 1).{ending}", times * value.width)

    def piece(self, value):
        value = self.of_width(value, 6) if value.width % 2 else value
        half = value.width // 2
        forms = [
            "{0}.chunk(2, -1)[1]",
            "{0}.split({1}, dim=1)[0]",
            "{0}[:, :{1}]",
            "{0}[..., 1::2]",
        ]
        forms += ["torch.mul(*{0}.chunk(2, dim=1))", "{0}.narrow(1, 1, {1})"]
        self.new(self.pick(forms).format(value, half), half)

    def heads(self, value):
        forms = ["{}.reshape(-1, 2, 2)", "{}.unflatten(1, (2, 2))"]
        forms += ["{}.contiguous().view(len(row), 2, -1)"]
        first, second, third = (
            self.assign(self.pick(forms).format(self.of_width(own, 4)))
            for own in (value, self.leaf(), self.leaf())
        )
        scores = [
            f"({first} * {second}).sum(-1)",
            f"torch.einsum('ehc,ehc->eh', {first}, {second})",
        ]
        scores += [f"(F.leaky_relu({first} + {second}) * {self.parameter(1, 2, 2)}).sum(dim=-1)"]
        scores += [f"F.leaky_relu({first}.sum(-1) + {second}.mean(-1), 0.2)"]
        score = self.assign(self.pick(scores))
        if self.random.random() < 0.7:
            score = self.assign(f"utils.softmax({score}, {self.end()}, num_nodes=n)")
        ending, width = self.pick([("flatten(1)", 4), ("reshape(-1, 4)", 4), ("mean(1)", 2)])
        self.new(f"({score}.unsqueeze(-1) * {third}).{ending}", width)

    def scalar(self, value):
        self.binary_with(self.new(self.pick(TO_SCALAR).format(value), 1))

    def softmax(self, value):
        self.binary_with(self.new(f"utils.softmax({value}, {self.end()}, None, n)", value.width))

    def binary_with(self, factor):
        other = self.leaf() if factor.width == 1 else self.of_width(self.leaf(), factor.width)
        self.new(f"{factor} * {other}", other.width)

    def norm(self, value):
        value = self.of_width(value, 4) if value.width < 3 else value
        # A large epsilon keeps constant rows and columns from magnifying their rounding errors.
        kind = self.pick(["nn.LayerNorm({}, 0.01)", "nn.BatchNorm1d({}, 0.01)"])
        self.new(f"{self.part(kind.format(value.width))}({value})", value.width)

    def detach(self, value):
        self.new(f"{value} * {value}.detach().cos()", value.width)

    def round_trip(self, value):
        """A reduction that is gathered again."""
        nodes = self.assign(self.reduced(value))
        self.new(f"{value} + {self.gathered(f'{nodes}.tanh()', value.width)}", value.width)

    def unknown(self, value):
        self.new(self.pick(UNKNOWN).format(value), value.width)

    def end(self):
        return self.pick(["col", "col", "col", "row"])

    def reduced(self, value):
        how = self.pick(["sum", "sum", "sum", "mean", "mean", "max", "min"])
        extreme = how in ("max", "min")
        # torch hands an extreme of exactly 0 less gradient than we do. No node has a 0.
        is_shifted = extreme and value not in self.gathers
        message = self.assign(f"{value} + 0.3719") if is_shifted else value
        words = {"m": message, "w": value.width, "i": self.end(), "how": how}
        words["zeros"], words["index"] = (
            self.pick(own).format(**words) for own in (ZEROS, INDICES)
        )
        form = self.pick(ANY_REDUCTION + SUMS * (how == "sum"))
        return self.assign(form.format(torch_how="a" * extreme + how, **words))

    RULES = {  # noqa: RUF012
        **{pointwise: 8, linear: 5, binary: 8, cat: 5, constant: 2, in_place: 2, stack: 1},
        **{piece: 2, heads: 2, scalar: 2, softmax: 2, norm: 2, detach: 1, round_trip: 1},
        **{stale: 0.5, unknown: 1},
    }


def build(seed):
    """A model of the seed's layer, and the layer's source, which tracebacks can show."""
    source, name, namespace = Writer(seed).source(), f"<layer {seed}>", {"__name__": __name__}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    call = taking("x", "edge_index", "pos", "edge_attr", "edge_weight", "edge_type")
    return randomized(Model(Case(namespace["Layer"], call), WIDTH, EDGE_WIDTH)), source


def step(model, problem, pairs=None):
    """Outputs, gradients and buffers by name. `pairs` has the options of pairs to list."""
    problem, leaves = problem.with_leaves()
    leaves |= dict(model.named_parameters())
    outputs = model(*(problem if pairs is None else explicit_pairs(problem, **pairs)))
    flat = torch.cat([own.flatten() for own in (*outputs, problem.x)])  # Outputs may be constant.
    upstream = torch.arange(1, len(flat) + 1).to(flat).sin()
    grads = torch.autograd.grad(flat, list(leaves.values()), upstream, materialize_grads=True)
    return outputs, dict(zip(leaves, grads, strict=True)), dict(model.named_buffers())


@pytest.mark.parametrize("seed", range(int(os.environ.get("OVERSQUASH_RANDOM_MESSAGES", 60))))
def test_a_random_layer_gives_what_it_gives_on_listed_edges(seed):
    torch.manual_seed(seed)
    (plain, source), problem = build(seed), tiny_problem(WIDTH, EDGE_WIDTH)
    print(source)
    for options in [None, *VARIANTS]:
        print("accelerate" if options is None else f"fully_adjacent with {options}")
        model = copy.deepcopy(plain)
        expected = step(copy.deepcopy(plain), problem, options)
        if options is None:
            ox.accelerate(model)
        else:
            ox.fully_adjacent(model, "layer", **options)
        torch.testing.assert_close(step(model, problem), expected)
