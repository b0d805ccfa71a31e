"""The weights of a softmax that a layer's own code takes on lazy edges.

Its result is an expression over all pairs, in which degrees, batch statistics and hooks have had
their effect. So it is enough to evaluate that for the chosen targets.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._compat.tracing import never_compiled
from oversquash_ext._convert.inspection.rows import Rows, as_mask, computed, joined
from oversquash_ext._convert.lazy_edges.expression import (
    Constant,
    Data,
    Expr,
    Gather,
    Index,
    NoRule,
    compute,
)
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges, OffDiagonal, Part
from oversquash_ext._convert.lazy_edges.softmax import Weights
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.rules.common import split_like

_DIVISIONS = ("div", "divide", "true_divide", "truediv", "itruediv")
_SCATTERS = ("scatter", "index_add", "index_reduce", "index_put")


@dataclass(eq=False)
class CaughtSoftmax:
    """`index` names the node that normalises each edge, and `weights` is the result.

    `sent_to` holds the ends into which what it weighs is reduced, with None for an unknown one.
    """

    index: list[Expr]
    weights: list[Expr]
    sent_to: set[int | None] = field(default_factory=set)


class CatchingSoftmax(TorchFunctionMode):
    """Sees an `exp` that is summed into the nodes and then divided, whoever wrote those steps.

    It hands one over once its weights reach the nodes. Those of a step on the real edges do not.
    """

    def __init__(self, hand_over: Callable[[CaughtSoftmax], None]) -> None:
        super().__init__()
        self._hand_over = hand_over
        # The keys are weak, since holding a lazy tensor would change how it is lowered.
        self._exps = WeakIdKeyDictionary()  # with the index that summed each, if any has
        self._weighed = WeakIdKeyDictionary()  # with the softmaxes that each is made of

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # The user has compiled a part of the layer.
            return func(*args, **kwargs)
        name, given = getattr(func, "__name__", "").strip("_"), _tensors((args, kwargs))
        softmaxes = dict.fromkeys(each for own in given for each in self._weighed.get(own, ()))
        if name.startswith(_SCATTERS):
            self._note_scatter(given, softmaxes)
            return func(*args, **kwargs)
        out = func(*args, **kwargs)
        if name == "exp":
            self._exps[out] = None
        elif name in _DIVISIONS and given and (index := self._exps.pop(given[0], None)):
            softmaxes[CaughtSoftmax(index, _pieces(out))] = None
        if softmaxes and not name.startswith("new"):  # Those read only a tensor's type.
            self._weighed.update((own, softmaxes) for own in _tensors(out))
        return out

    def _note_scatter(self, given: list[Tensor], softmaxes: Iterable[CaughtSoftmax]) -> None:
        forms = [own.form for own in given if isinstance(own, LazyTensor) and own.is_symbolic]
        indices = [own for own in forms if isinstance(own, list) and _end_of(own) is not None]
        for softmax in softmaxes:
            if not softmax.sent_to:
                self._hand_over(softmax)
            softmax.sent_to.add(_end_of(indices[0]) if indices else None)
        for own in given:
            if indices and own in self._exps:
                self._exps[own] = list(indices[0])


def _tensors(values: Any) -> list[Tensor]:
    return [own for own in tree_leaves(values) if isinstance(own, Tensor)]


def _end_of(pieces: list[Expr]) -> int | None:
    return next((own.end for own in pieces if isinstance(own, Index)), None)


def _pieces(tensor: Tensor) -> list[Expr]:
    if isinstance(tensor, LazyTensor) and isinstance(tensor.form, list):
        return list(tensor.form)
    rows = tensor.materialize() if isinstance(tensor, LazyTensor) else tensor
    return [Data(Part(len(rows), rows.device), rows.detach().clone())]


def own_weights(targets: Tensor, label: str, softmax: CaughtSoftmax) -> tuple[Rows, int]:
    """Returns the weights, and the row of the layer's edge_index that holds their targets."""
    index: Any = softmax.index
    if not all(isinstance(own, Index) and own.end == index[0].end for own in index):
        raise _unreadable(label, "it extends each row of its edges on its own. Extend edge_index")
    end, parts = index[0].end, [own.part for own in index]
    if softmax.sent_to == {1 - end}:
        raise _unreadable(label, "its softmax is over the edges that leave each node")
    chosen = as_mask(targets, parts[0].sizes[end], parts[0].device, label)
    first = softmax.weights[0]
    # The scores of PyG's softmax spare two passes over all pairs.
    are_scores = isinstance(first, Weights)
    try:
        given = first.softmax.scores if isinstance(first, Weights) else softmax.weights
        pieces = split_like(given, [part.count for part in parts])
    except NoRule:
        raise _unreadable(label, "its scores do not line up with its edges") from None
    found = [_rows(*own, end, chosen, are_scores) for own in zip(pieces, parts, strict=True)]
    rows = joined(found).softmax() if are_scores else joined(found)
    tolerance, totals = max(1e-3, torch.finfo(first.dtype).eps ** 0.5), rows.totals()
    if ((totals != 0) & ((totals - 1).abs() > tolerance)).any():
        raise _unreadable(label, "they do not sum to 1 for each target, as a softmax does")
    return rows, end


def _rows(expr: Expr, part: Edges, end: int, chosen: Tensor, are_scores: bool) -> Rows:
    """Evaluates `expr` on the edges of `part` that have a chosen node at `end`."""
    places = None
    if isinstance(part, AllPairs) and not expr.has_data:
        edge_index = part.graph(end).into(chosen).edge_index
        if isinstance(part, OffDiagonal):
            edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    else:
        (places,) = chosen[part.edge_index()[end]].nonzero(as_tuple=True)
        edge_index = part.edge_index()[:, places][[1 - end, end]]

    def of_some(some: slice) -> Tensor:
        far, near = edge_index[:, some]

        def leaf_rows(own: Any) -> Tensor | None:
            if isinstance(own, Gather):
                return own.tensor[near if own.end == end else far]
            if isinstance(own, Constant):
                return own.tensor.expand(len(near), *own.tail)
            if isinstance(own, Data):
                assert places is not None
                return own.tensor[places[some]]
            return own if isinstance(own, Tensor) else None

        return compute(expr, leaf_rows)

    rows = computed(edge_index, of_some)
    if not (isinstance(part, AllPairs) and part.weighs_mean):
        return rows
    sizes = part.graph_sizes(end)[edge_index[1], None].to(rows.values.dtype)
    return rows._replace(values=rows.values - sizes.log() if are_scores else rows.values / sizes)


def _unreadable(label: str, reason: str) -> ValueError:
    return ValueError(f"{label} cannot show its attention weights: {reason}.")
