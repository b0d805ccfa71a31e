"""Carries what a model's call knows to its changed layers, in that thread and for that call."""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from oversquash_ext._compat import tensors
from oversquash_ext._compat.modules import pre_hooks
from oversquash_ext._compat.tracing import record
from oversquash_ext._convert.arguments import model_signature
from oversquash_ext._convert.batches import BatchContext, BatchRules, is_data
from oversquash_ext._convert.pass_graphs import PassGraphs
from oversquash_ext._layers.layer import refuse_script
from oversquash_ext.graph._crossing import CrossingCheck

_NAME_THE_LAYER = "Name the layer that you mean: fully_adjacent(model, layer=...)."
_MOST_LATE_CHECKS = 64

# For each call of a fully-adjacent layer: its name, the address of its edges, and what it ran on.
Replays = list[tuple[str, int | None, Any]]


class ForwardPass:
    """One running call of the model. After a graph break, part of a compiled one runs eagerly."""

    backward_id, first_node, has_grad = -1, 0, True

    def __init__(self, model: torch.nn.Module, graphs: PassGraphs) -> None:
        self.model, self.graphs = model, graphs
        self.batches: BatchContext | None = None
        self.has_run: list[str] = []
        self.replays: Replays = []
        if not torch.compiler.is_compiling():
            self.backward_id = tensors.backward_pass_id()
            self.first_node = tensors.next_node_number()
            self.has_grad = torch.is_grad_enabled()

    def keep(self, name: str, edges: Any, source: Any) -> None:
        """Records what a layer ran on, if activation checkpointing may run it again."""
        if torch.compiler.is_compiling() or not self.has_grad:
            return
        if tensors.saved_tensor_hook() is not None or not torch.is_grad_enabled():
            self.replays.append((name, _address(edges), source))


class ModelContext:
    """The hooks round a changed model. They are copied and pickled along with it.

    Nothing is left on a module, where a checkpointed layer would read it after another batch had
    passed through.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.signature = model_signature(model)
        self.local = threading.local()
        self.is_accelerated = self.unpacks_graphs = self.builds_several = False
        self.rules: BatchRules | None = None  # if a layer is fully adjacent
        self.guessed: list[str] = []  # the layers that were taken to be last, which calls check
        self.handles: list[RemovableHandle] = [
            model.register_forward_pre_hook(self.enter, with_kwargs=True),
            model.register_forward_hook(self.leave, always_call=True),
        ]
        vars(model)["__prepare_scriptable__"] = refuse_script

    def detach(self, model: torch.nn.Module) -> None:
        del vars(model)["__prepare_scriptable__"]
        for handle in self.handles:
            handle.remove()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, local=threading.local())

    def enter(
        self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        graphs = PassGraphs(is_running=True, builds_several=self.builds_several)
        self.local.running = running = ForwardPass(model, graphs)
        call = self.signature.bind(args, kwargs)
        if self.unpacks_graphs:
            call = graphs.given.unpack(call)
        if self.rules is not None:
            self._finish_late_checks([])
            running.batches = BatchContext(self.rules, self.signature, call)
            call = running.batches.for_forward
            running.batches.start_checks(graphs)
        return call.unbind()

    def leave(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        running, self.local.running = getattr(self.local, "running", None), None
        if running is None:
            return
        running.graphs.given.put_back()
        if running.replays:
            outputs = _tensors_in([output, args])
            tensors.tag_autograd_nodes(outputs, running.first_node, id(self), running.replays)
        if running.graphs.has_checked:
            self.builds_several = running.graphs.builds_several
        running.graphs.finish_checks()
        self._finish_late_checks(running.graphs.late_checks)

    def _finish_late_checks(self, added: list[CrossingCheck]) -> None:
        if torch.compiler.is_compiling() or not (added or hasattr(self.local, "late_checks")):
            return
        late = vars(self.local).setdefault("late_checks", [])
        late += added
        while late and (len(late) > _MOST_LATE_CHECKS or late[0].is_ready()):
            late.pop(0).finish()

    def running(self) -> ForwardPass | None:
        """Returns this thread's pass, unless a backward pass within it is replaying a layer."""
        running = getattr(self.local, "running", None)
        if running is None or torch.compiler.is_compiling():
            return running
        return running if running.backward_id == tensors.backward_pass_id() else None

    def graphs(self) -> PassGraphs:
        running = self.running()
        return PassGraphs(is_running=False) if running is None else running.graphs

    def replayed(self, name: str, edges: Any) -> Any:
        """Returns what a layer ran on in the forward pass that checkpointing now repeats."""
        outer = getattr(self.local, "running", None)
        replays = tensors.tag_of_running_node(id(self)) or ([] if outer is None else outer.replays)
        calls = [(address, source) for own, address, source in replays if own == name]
        if any(not source.is_like(calls[0][1]) for _, source in calls):
            calls = [call for call in calls if call[0] == _address(edges)]
        if calls and all(source.is_like(calls[0][1]) for _, source in calls):
            return calls[0][1]
        raise RuntimeError(
            f"The fully-adjacent layer '{name}' ran outside model(...), so it has no batch. That "
            "happens in model.forward(...), in other methods, and in a checkpointed block that the "
            "model's output does not depend on. There, use "
            "oversquash_ext.nn.FullyAdjacent(conv)(x, batch)."
        )

    def note_run(self, running: ForwardPass, name: str) -> None:
        if self.guessed and name in running.has_run:
            raise RuntimeError(
                f"'{name}' was made fully adjacent as the last graph layer, but ran twice. To make "
                f"every run fully adjacent, pass layer='{name}'. For the last run alone, call "
                "oversquash_ext.nn.FullyAdjacent(conv) there."
            )
        record(running.has_run, name)

    def guess(self, model: torch.nn.Module, names: list[str]) -> None:
        """Makes each call check that the layers `names`, taken to be last, have run."""
        self.guessed = names
        self.handles.append(model.register_forward_hook(self.check_that_layers_ran, prepend=True))

    def watch(self, name: str, layer: torch.nn.Module) -> None:
        """Makes a layer that is not changed raise if it runs after the one taken to be last."""
        self.handles.append(layer.register_forward_pre_hook(partial(self.check_order, name)))

    def check_order(self, name: str, layer: torch.nn.Module, args: Any) -> None:
        running = self.running()
        if running is not None and running.has_run:
            raise RuntimeError(
                f"'{self.guessed[0]}' was made fully adjacent as the last graph layer, but "
                f"'{name}' ran after it. {_NAME_THE_LAYER} Or pass example=... to have it found."
            )

    def check_that_layers_ran(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        running = self.running()
        if running is not None and not running.has_run:
            raise RuntimeError(
                f"'{self.guessed[0]}' was made fully adjacent, but did not run. {_NAME_THE_LAYER}"
            )


def context_of(model: torch.nn.Module) -> ModelContext | None:
    owners = (getattr(hook, "__self__", None) for hook in pre_hooks(model))
    return next((owner for owner in owners if isinstance(owner, ModelContext)), None)


def _address(edges: Any) -> int | None:
    """Tells edges apart. Reentrant checkpointing replays a layer on detached aliases."""
    is_dense = isinstance(edges, Tensor) and edges.layout == torch.strided
    return edges.data_ptr() if is_dense else id(edges)


def _tensors_in(values: Any) -> list[Tensor]:
    found = []
    for leaf in tensors.tree_leaves(values):
        held = leaf.to_dict() if is_data(leaf) and hasattr(leaf, "to_dict") else leaf
        held = getattr(held, "__dict__", held) if not isinstance(held, Tensor) else held
        found += [value for value in tensors.tree_leaves(held) if isinstance(value, Tensor)]
    return found
