"""One call of a user's layer on lazy edges: when rules apply, and what became of its ops."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._compat import tensors
from oversquash_ext._compat.dispatch import watch
from oversquash_ext._compat.pyg import is_generated_module
from oversquash_ext._convert.arguments import is_edge_index
from oversquash_ext._convert.lazy_edges.algebra import NARROW
from oversquash_ext._convert.lazy_edges.expression import Data, NoRule, itself
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_edge_index
from oversquash_ext._convert.lazy_edges.methods import Method
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges, Listed, Part
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage, replaced
from oversquash_ext.graph import Complete

# So few edges are left of a list that they are not worth a graph of their own.
_FEWEST_OF_ALL_EDGES = 1 / 8


class Rule(NamedTuple):
    """`run(scope, func, *args, **kwargs)` stands in for an op, or raises `NoRule`."""

    run: Callable[..., Any]
    widens: bool = False  # It is worth running on real features, to keep a wider result lazy.
    reads_values: bool = True
    is_pointwise: bool = False


class Scope:
    """`label` names the layer in messages. `max_pairs` is None if all edges are listed.

    Between two sets, `nodes` counts the larger one.
    """

    def __init__(
        self,
        rules: Mapping[Any, Rule],
        device: torch.device,
        label: str,
        max_pairs: int | None = None,
        nodes: int = 0,
    ) -> None:
        self.rules, self.device, self.label, self.max_pairs = rules, device, label, max_pairs
        self.has_pairs, self.is_open, self.nodes = max_pairs is not None, True, nodes
        self.pairs: Complete | None = None  # those of the lazy edge_index
        self.counts: set[int] = set()  # of the edges in each edge_index
        self.log: set[Method] = set()
        self.stopped_by: str | None = None
        self.weighted_counts: list[Tensor] = []
        self._reader: Any = None
        self._copies: dict[int, tuple[Tensor, Any, Data]] = {}
        self._watched: set[int] = set()
        self._hook, self._backward = tensors.saved_tensor_hook(), tensors.backward_pass_id()
        self.began_in_function = tensors.is_in_function_forward()

    def close(self) -> None:
        self.is_open = False
        self._copies.clear()
        self.weighted_counts.clear()

    def takes_rules(self) -> bool:
        """Rules would lose a custom Function's gradient, and differ in a checkpoint's replay."""
        if not (self.is_open or self.has_pairs) or tensors.backward_pass_id() != self._backward:
            return False
        if tensors.is_in_function_forward() and not (self.began_in_function and self.is_open):
            return False
        return tensors.saved_tensor_hook() in (None, self._hook)

    def outside_checkpoints(self) -> AbstractContextManager[Any]:
        """Hides the one evaluation of a lazy tensor from a checkpoint that would not repeat it."""
        if tensors.saved_tensor_hook() in (None, self._hook):
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)

    def by_rule(self, func: Any, args: Any, kwargs: dict[str, Any], found: list[LazyTensor]) -> Any:
        rule = self.rules.get(func) or self.rules.get(tensors.qualified_op_name(func))
        if rule is None or kwargs.get("out") is not None or not self.takes_rules():
            raise NoRule
        symbolic = [own for own in found if own.scope is self and own.is_symbolic]
        if not (symbolic or (rule.widens and len(found) == 1 and found[0].scope is self)):
            raise NoRule
        if symbolic and len(symbolic) < len(found):
            kept = set(map(id, symbolic))
            args, kwargs = replaced(
                (args, kwargs), lambda own: own if id(own) in kept else self.read(own, func)
            )
        storages, self._reader = [own.storage_of for own in symbolic], func
        # A form other than expressions or ends may have a way of its own with the op.
        special = next((own.form for own in symbolic if hasattr(own.form, "answer")), None)
        try:
            if special is None:
                out = rule.run(self, func, *args, **kwargs)
            else:
                out = special.answer(self, rule, func, args, kwargs)
        except TypeError as error:  # Arguments that the rule does not know, or that torch refuses.
            raise NoRule from error
        if rule.reads_values:
            result = getattr(out[0] if isinstance(out, tuple) and out else out, "storage_of", None)
            for storage in storages:
                storage.is_bypassed |= storage is not result and storage.real is None
        return out

    def read(self, tensor: LazyTensor, func: Any) -> Tensor:
        tensor.scope._reader = func
        return tensor.materialize()

    def on_real_tensors(
        self, func: Any, args: Any, kwargs: dict[str, Any], found: list[LazyTensor]
    ) -> Any:
        has_ends = any(isinstance(own.form, Ends) or own.storage_of.is_index for own in found)
        were_real = all(own.form is None for own in found)
        reals = {id(own): self.read(own, func) for own in found}
        given, options = replaced((args, kwargs), lambda own: reals[id(own)])
        nodes = [real.grad_fn for real in reals.values()]
        self._copies.clear()  # The op may give a way to change them that leaves no trace.
        try:
            out = func(*given, **options)
        except RuntimeError as error:
            if self.has_pairs and not self.is_open and "size" in str(error):
                raise RuntimeError(
                    f"{error}. {self.label} gave a tensor with a row for each pair, which does not "
                    "fit the real edges. Make the last layer fully adjacent, or go on with the "
                    "edge features that this one was handed."
                ) from error
            raise
        by_id = {id(own): own for own in found}
        for (key, real), node in zip(reals.items(), nodes, strict=True):
            if real.grad_fn is not node:  # It was changed in place.
                for member in by_id[key].storage_of.live_members():
                    member.link(itself, [member.materialize()])
        same = next((own for own in found if reals[id(own)] is out), None)
        if same is not None:  # A custom Function must return the very tensor that it marks dirty.
            return same if were_real or tensors.is_in_function_forward() else out
        if type(out) is not Tensor or not (self.is_open and self.takes_rules()):
            return out
        if has_ends and not self.has_pairs and is_edge_list(out):
            return (
                self.listed(out) if out.size(1) >= max(self.counts) * _FEWEST_OF_ALL_EDGES else out
            )
        return self.watched(out) if were_real else out

    def listed(self, edge_index: Tensor, find_graph: Any = None) -> LazyTensor:
        ends = Ends([Listed(edge_index, find_graph=find_graph)])
        return lazy_edge_index(self, ends, edge_index.dtype, edge_index)

    def watched(self, tensor: Tensor) -> Tensor:
        """Lets the rules see the ops on narrow features of the edges, and returns others as is."""
        if (
            tensor.layout != torch.strided
            or not 1 <= tensor.dim() <= 2
            or tensor.device != self.device
        ):
            return tensor
        if tensor.size(0) not in self.counts or tensor.numel() > NARROW * tensor.size(0):
            return tensor
        self._watched.add(id(tensor))
        storage = Storage(lambda: tensor)
        storage.set(tensor)
        lazy = LazyTensor.of(self, storage, None, tensor.shape, tensor.dtype)
        lazy.computed = tensor
        lazy.link(itself, [tensor] if tensor.requires_grad else [])
        return lazy

    def copy_of(self, tensor: Tensor) -> Data:
        """Copies real rows, once while they stay the same."""
        kept = self._copies.get(id(tensor))
        if (
            kept is not None
            and not kept[1]()
            and bool(kept[2].leaves) == (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return kept[2]
        data = Data(Part(tensor.size(0), tensor.device), tensor.clone())
        if (
            self.is_open
            and id(tensor) in self._watched
            and (is_changed := watch(tensor)) is not None
        ):
            self._copies[id(tensor)] = tensor, is_changed, data
        return data

    def counts_pairs(self, count: Any) -> bool:
        """Whether a size is that of some edge_index with pairs, and cannot be that of the nodes."""
        return self.has_pairs and count in self.counts and count > self.nodes

    def note_computed(self) -> None:
        if self.stopped_by is None and not self.has_pairs:
            self.stopped_by = _describe(self._reader)

    def check_count(self, count: int, func: Any = None) -> None:
        """Lets the op that is running have a real row for each of so many pairs."""
        culprit = _describe(func or self._reader)
        if self.max_pairs is not None and count > self.max_pairs:
            raise ValueError(
                f"{self.label} needs every pair as an explicit edge, for {culprit}, and {count:,} "
                f"pairs exceed max_pairs={self.max_pairs:,}. Write that step with ops that treat "
                "each edge on its own, use smaller batches, or raise max_pairs if memory allows."
            )
        self.stopped_by = self.stopped_by or culprit

    def check_reading_index(self, parts: Sequence[Edges]) -> None:
        if any(isinstance(part, AllPairs) and part.weighs_mean for part in parts):
            raise ValueError(
                f"{self.label} cannot weigh its pairs by edge_weight='mean': it takes no "
                f"edge_weight, and {_describe(self._reader)} is no sum, mean, maximum or minimum. "
                "Give the layer an edge_weight argument, or leave the option out."
            )


def is_edge_list(tensor: Tensor) -> bool:
    return is_edge_index(tensor) and tensor.size(1) > 0


def _describe(func: Any) -> str:
    """Names an op, and the innermost line that led to it: the user's, or else PyG's."""
    name = getattr(func, "__name__", str(func)).partition(".")[0]
    if name == "__get__":
        name = func.__self__.__name__
    frame: Any = sys._getframe()
    best = None
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "oversquash_ext" and frame.f_code.co_name == "run_lazily":
            break
        if package.startswith("torch_geometric") or is_generated_module(
            frame.f_globals.get("__name__", "")
        ):
            best = best or frame
        elif package not in ("torch", "oversquash_ext"):
            best = frame
            break
        frame = frame.f_back
    where = "" if best is None else f" at {Path(best.f_code.co_filename).name}:{best.f_lineno}"
    return f"`{name.strip('_')}`{where}"
