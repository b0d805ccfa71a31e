"""`FullyAdjacent`, the module that runs one layer on all pairs."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from oversquash_ext._compat import modules
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS, Call
from oversquash_ext._convert.given_batch import current_block
from oversquash_ext._convert.lazy_call import can_be_lazy
from oversquash_ext._convert.lazy_edges.tensor import is_unread
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.one_layer import run_padded
from oversquash_ext._convert.padded.padding import Padding
from oversquash_ext._convert.padded.runner import OnMatrix, takes_matrix
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.patch import has_own_forward
from oversquash_ext._convert.plans import Unsupported
from oversquash_ext._convert.remembering import note, pair_options
from oversquash_ext._convert.two_sets import Batch, graph_of_ends, is_between
from oversquash_ext._layers.layer import (
    Features,
    as_graph,
    complete_graph,
    is_reversed,
    refuse_script,
    reset,
)
from oversquash_ext._layers.neighbours import pairs_of
from oversquash_ext._library import refuse_jit_trace
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.graph._checks import check_dense
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS

_NO_BATCH = (
    "FullyAdjacent needs `batch`, the graph of each node, to keep graphs apart. If x is always one "
    "graph, say so with FullyAdjacent(conv, single_graph=True). In a sampled mini-batch, that "
    "joins the nodes that happen to be sampled together, so a prediction depends on its batch."
)


class FullyAdjacent(torch.nn.Module):
    """One layer, run as if every node neighboured every node of its graph.

    It shares the layer's parameters under the layer's own names, so the two exchange checkpoints.
    The layer itself is not changed. Its hooks run, and see all pairs as its edges.

    Args:
        conv: a PyG layer, one from `oversquash_ext.nn`, or any module that takes `(x, edge_index)`
            or `(x, adj)`.
        self_pairs: whether each node is its own neighbour. A `Complete` brings its own setting.
            Between two sets of nodes it must be True.
        single_graph: take [N, d] input without a `batch` to be one graph.
        edge_weight: the weight of every pair; by default 1. With "mean" it is 1/n of its graph.
        edge_attr: the features of every pair, as a vector or one number; by default zeros.
        edge_type: the relation of every pair; by default 0.
        max_pairs: the most pairs to list as explicit edges, for a step that has no rule.

    Examples:
        >>> layer = ox.nn.FullyAdjacent(ox.nn.GCNConv(8, 16))
        >>> layer(torch.randn(5, 8), torch.tensor([0, 0, 0, 1, 1])).shape
        torch.Size([5, 16])
        >>> mask = torch.tensor([[True, True, True], [True, True, False]])
        >>> layer(torch.randn(2, 3, 8), mask=mask).shape
        torch.Size([2, 3, 16])
    """

    conv: torch.nn.Module
    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        conv: torch.nn.Module,
        *,
        self_pairs: bool = True,
        single_graph: bool = False,
        edge_weight: float | Literal["mean"] | None = None,
        edge_attr: float | Sequence[float] | Tensor | None = None,
        edge_type: int | None = None,
        max_pairs: int = DEFAULT_MAX_PAIRS,
    ) -> None:
        super().__init__()
        if not isinstance(conv, torch.nn.Module):
            raise TypeError(f"conv must be a torch.nn.Module, not {type(conv).__name__}")
        values = PairValues(conv, edge_weight, edge_attr, edge_type, max_pairs)
        label = f"The fully-adjacent {type(conv).__name__}"
        kind = OnMatrix if takes_matrix(conv) else FullyAdjacentForward
        self._runner = kind(conv, values, label, self_pairs=self_pairs)
        _check_arguments(conv, self._runner)
        self.self_pairs = self_pairs
        self.single_graph = single_graph
        self.training = conv.training
        # Adopting the layer's members, not the layer as a child, keeps a prefix off every key.
        modules.share_members(self, conv)
        is_learned = isinstance(edge_attr, torch.nn.Parameter) and values.attr_path is None
        learned = torch.nn.ParameterList([edge_attr]) if is_learned else None
        vars(self).update(conv=conv, _learned=learned)
        self.register_state_dict_post_hook(_remember_options)

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Module]]:
        yield from super().named_modules(memo, prefix, remove_duplicate)
        # A learned `edge_attr` is another module's. As a tied duplicate it gets no key of its own,
        # and yet `functional_call` swaps it here too.
        if self._learned is not None and not remove_duplicate:
            yield f"{prefix}._learned".lstrip("."), self._learned  # type: ignore[misc]

    def train(self, mode: bool = True) -> Self:
        self.conv.train(mode)
        return super().train(mode)

    def reset_parameters(self) -> None:
        reset(self.conv)

    def extra_repr(self) -> str:
        return f"{type(self.conv).__name__}, self_pairs={self.self_pairs}"

    def forward(
        self,
        x: Features,
        batch: Batch = None,
        *,
        mask: Tensor | None = None,
        size: tuple[int, int] | None = None,
    ) -> Tensor:
        """Runs the layer on all pairs of each graph.

        Args:
            x: features [N, d], or padded [..., N, d]. Between two sets of nodes,
                `(x_source, x_target)`; where the layer allows it, `x_target` may be None.
            batch: for [N, d] input, the graph of each node [N], or a `Complete`. Between two sets,
                `(source_batch, target_batch)` or a `Complete.between`.
            mask: for padded input, 1 at the real nodes and 0 elsewhere, [..., N].
            size: with `single_graph=True` and no `x_target`, the numbers of sources and of targets.

        Returns:
            The layer's output, in the layout of `x`. Padding is never read, and gets zero output
            and gradient.
        """
        refuse_jit_trace()
        if batch is None and mask is None and (block := current_block()) is not None:
            is_padded = isinstance(x, Tensor) and x.dim() > 2
            batch, mask = (None, block.given("mask")) if is_padded else (block.given("batch"), None)
        if isinstance(x, (tuple, list)):
            if mask is not None:
                raise ValueError("two sets of nodes take a batch for each, and no mask")
            return self._between(tuple(x), batch, size)
        if size is not None or isinstance(batch, (tuple, list)) or is_between(batch):
            raise ValueError("between two sets of nodes, x must be (x_source, x_target)")
        check_dense(x, "x")
        is_one_padded = x.dim() == 2 and mask is not None and mask.shape[:1] == x.shape[:1]
        if x.dim() <= 2 and not (is_one_padded and batch is None):
            return self._within(x, self._graph(x, batch, mask))
        if batch is not None:
            raise ValueError("padded [B, N, d] input takes `mask=`, by keyword, and no batch")
        return run_padded(self._within, self._runner, self, x, mask, self.self_pairs)

    def _within(
        self, x: Tensor, graph: Complete | EdgesAndPairs, padding: Padding | None = None
    ) -> Any:
        signature = self._runner.signature
        arguments = dict.fromkeys(self._runner.ends or [signature.nodes or "x"], x)
        if "batch" in signature.names:
            arguments["batch"] = pairs_of(graph).batch
        return self._run(arguments, graph, padding)

    def _between(self, x: tuple[Any, ...], batch: Batch, size: tuple[int, int] | None) -> Tensor:
        signature = self._runner.signature
        if self._runner.is_dense:
            raise TypeError(f"{type(self.conv).__name__} takes one set of nodes, and no tuple x")
        if batch is None and not self.single_graph:
            raise ValueError(_NO_BATCH)
        order = slice(None, None, -1 if is_reversed(self.conv) else 1)
        graph = graph_of_ends(x, batch, size, self.self_pairs, order)
        pairs = pairs_of(graph)
        arguments = dict(zip(self._runner.ends, x, strict=False)) or {signature.nodes or "x": x}
        if "batch" in signature.names:
            arguments["batch"] = (pairs.source_batch, pairs.target_batch)[order]
        if x[0] is None or x[1] is None:
            if "size" not in signature.names:
                raise ValueError(
                    f"{type(self.conv).__name__} takes no size, so both sets need features"
                )
            arguments["size"] = (pairs.num_sources, pairs.num_targets)[order]
        return self._run(arguments, self._with_pair_type(graph))

    def _run(
        self,
        arguments: dict[str, Any],
        graph: Complete | EdgesAndPairs,
        padding: Padding | None = None,
    ) -> Any:
        conv, runner = modules.as_replica(self.conv, self), self._runner
        learned: Any = self._learned
        edge_attr = runner.values.features_in(conv) if learned is None else learned[0]
        pairs = Pairs(graph, edge_attr, padding)
        if modules.is_hooked(conv):
            return self._run_with_hooks(conv, Call(arguments, 0), pairs)
        if modules.has_pre_hooks(conv):  # They only make its weights.
            modules.run_pre_hooks(conv, (next(iter(arguments.values())),), {})
        return runner.run(conv, (), arguments, pairs)

    def _with_pair_type(self, graph: Complete | EdgesAndPairs) -> Complete | EdgesAndPairs:
        if isinstance(graph, Complete) or graph.pair_type is not None:
            return graph
        return EdgesAndPairs(graph.edges, graph.pairs, pair_type=self._runner.values.edge_type)

    def _graph(
        self, x: Tensor, batch: Tensor | Complete | EdgesAndPairs | None, mask: Tensor | None
    ) -> Complete | EdgesAndPairs:
        if x.dim() != 2:
            raise ValueError(f"x must have shape [N, d] or [B, N, d], not {list(x.shape)}")
        if mask is not None:
            raise ValueError("a mask needs padded [B, N, d] input; with [N, d], pass `batch`")
        if batch is None and not self.single_graph:
            raise ValueError(_NO_BATCH)
        if not isinstance(batch, EdgesAndPairs):
            batch = complete_graph(x.size(0), x.device, batch, self.self_pairs)
        batch = self._with_pair_type(batch)
        if torch.compiler.is_compiling() or not (isinstance(batch, Complete) and _fits(x, batch)):
            as_graph(x if x.is_floating_point() else x.float(), batch)  # Some layers take integers.
        batch._join_stream()
        return batch

    def _run_with_hooks(self, conv: torch.nn.Module, call: Call, pairs: Pairs) -> Any:
        """Shows the layer's hooks all pairs, and keeps its fast form unless they use them."""
        runner, signature = self._runner, self._runner.signature
        listed, scope = runner.with_pairs(conv, runner.bind(conv, call, pairs), can_be_lazy())
        listed = signature.in_order(listed.arguments)
        if modules.has_backward_hooks(conv) or has_own_forward(conv):
            why = Unsupported("it has a backward hook, or its forward was replaced")
            out, route = runner.run_listed(conv, listed, scope, pairs, why, _call_with_hooks)
            return runner.noted(conv, route, out)
        args, kwargs = modules.run_pre_hooks(conv, *listed.unbind())
        hooked = signature.bind_layer(args, kwargs)
        lazy = {name: own for name, own in listed.arguments.items() if name not in call.arguments}
        is_intact = (
            hooked.arguments.get(name) is own and is_unread(own) for name, own in lazy.items()
        )
        if not modules.has_pre_hooks(conv) or all(is_intact):
            others = {name: own for name, own in hooked.arguments.items() if name not in lazy}
            out = runner.run(conv, (), others, pairs)
        else:
            why = Unsupported("a pre-hook uses its edges")
            out, route = runner.run_listed(conv, hooked, scope, pairs, why, Call.run)
            out = runner.noted(conv, route, out)
        return modules.run_forward_hooks(conv, args, kwargs, out)


def _remember_options(wrapper: FullyAdjacent, state: Any, prefix: str, metadata: Any) -> None:
    options = pair_options(wrapper._runner.values, wrapper.single_graph, wrapper.self_pairs)
    note(metadata, {"wrapper": options})


def _fits(x: Tensor, pairs: Complete) -> bool:
    return x.size(0) == pairs.num_nodes and x.device == pairs.device


def _call_with_hooks(call: Call, conv: torch.nn.Module) -> Any:
    args, kwargs = call.unbind()
    return conv(*args, **kwargs)


def _check_arguments(conv: torch.nn.Module, runner: FullyAdjacentForward) -> None:
    signature = runner.signature
    supplied = (
        *(runner.ends or [signature.nodes]),
        signature.edges,
        signature.mask,
        "batch",
        *EDGE_ARGUMENTS,
    )
    if missing := [name for name in signature.required if name not in supplied]:
        raise TypeError(
            f"{type(conv).__name__} also needs {', '.join(missing)}, which FullyAdjacent does not "
            "take. Call the layer in a model, and use fully_adjacent(model)."
        )
    for name in runner.values.chosen():
        if name not in signature.names:
            raise ValueError(f"{name} was set, but {type(conv).__name__} takes none")
