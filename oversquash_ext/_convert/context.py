"""Carries what a model's call knows to its changed layers, in that thread and for that call."""

import threading
from collections import deque
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from oversquash_ext._compat import tensors
from oversquash_ext._compat.fx import keep_hooks_in_copies
from oversquash_ext._compat.modules import pre_hooks
from oversquash_ext._convert.arguments import model_signature
from oversquash_ext._convert.batches import BatchContext, BatchRules, without_added
from oversquash_ext._convert.dry_run import dry_run_of, tensors_in
from oversquash_ext._convert.given_batch import current_block
from oversquash_ext._convert.given_graphs import may_hold_graphs
from oversquash_ext._convert.last_layer import LastLayerCheck
from oversquash_ext._convert.pass_graphs import PassGraphs
from oversquash_ext._convert.passes import ForwardPass, find_caller
from oversquash_ext._convert.replays import Replay, address_of, checksum_of, find_replay
from oversquash_ext._convert.steps import methods
from oversquash_ext._convert.steps.totals import StepTotals
from oversquash_ext._layers.layer import refuse_script
from oversquash_ext.graph._crossing import CrossingCheck

_MOST_LATE_CHECKS = _MOST_LOOSE_REPLAYS = 64


class ModelContext:
    """The hooks round a changed model. They are copied and pickled along with it.

    Nothing is left on a module, where a checkpointed layer would read it after another batch had
    passed through.
    """

    def __init__(self, model: nn.Module) -> None:
        self.signature = model_signature(model)
        self.is_accelerated = self.unpacks_graphs = self.builds_several = False
        self.rules: BatchRules | None = None  # if a layer is fully adjacent
        self.last_layer: LastLayerCheck | None = None  # if no layer was named
        self.totals: dict[str, StepTotals] = {}  # for each method whose steps must be counted
        self.handles: list[RemovableHandle] = [
            model.register_forward_pre_hook(self.enter, with_kwargs=True),
            model.register_forward_hook(self.leave, always_call=True),
        ]
        self.__setstate__({})
        keep_hooks_in_copies(model)
        vars(model)["__prepare_scriptable__"] = refuse_script

    def detach(self, model: nn.Module) -> None:
        vars(model).pop("__prepare_scriptable__", None)  # A copy of an fx module lacks it.
        methods.undo(model)
        for handle in self.handles:
            handle.remove()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"local": None, "loose_replays": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.local = threading.local()
        # Those of passes that have no output to tag, or whose replay will lack their batch.
        self.loose_replays = deque[Replay](maxlen=_MOST_LOOSE_REPLAYS)

    def check_placement(self, model: nn.Module) -> None:
        """Makes each call check where FA was put."""
        self.handles.append(model.register_forward_hook(self.check, prepend=True, with_kwargs=True))

    def enter(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if dry_run_of(model) is not None:
            keywords = () if self.rules is None else self.rules.keywords
            call = without_added(self.signature, self.signature.bind(args, kwargs), *keywords)
            return call.unbind()
        graphs = PassGraphs(is_running=True, builds_several=self.builds_several)
        block = None if self.rules is None else current_block()
        self.local.running = running = ForwardPass(model, graphs, block)
        if self.rules is None and not may_hold_graphs(args, kwargs):
            return args, kwargs
        call = self.signature.bind(args, kwargs)
        if self.unpacks_graphs:
            call = graphs.given.unpack(call)
        if self.rules is None:
            return call.unbind()
        self._finish_late_checks([])
        given, call = call.arguments, without_added(self.signature, call, *self.rules.keywords)
        batches = BatchContext(self.rules, given, call.arguments, block)
        if batches.has_any or running.backward_id == -1 or not self.loose_replays:
            batches.check_input()
            batches.start_checks(graphs)
            running.batches = batches
        if "forward" in self.totals:
            running.count_steps(self.totals["forward"], model, *call.unbind())
        return call.unbind()

    def check(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        running = self.running()
        if running is not None and running.batches is not None:
            if self.last_layer is not None:
                self.last_layer.after_model(running, model, args, kwargs)
            running.check_steps()

    def leave(self, model: nn.Module, args: Any, output: Any) -> None:
        running, self.local.running = getattr(self.local, "running", None), None
        if running is None:
            return
        graphs = running.graphs
        graphs.given.put_back()
        if running.replays:
            outputs = tensors_in([output, args])
            tensors.tag_autograd_nodes(outputs, running.first_node, id(self), running.replays)
        if graphs.has_checked:
            self.builds_several = graphs.builds_several
        if graphs.checks or self.rules is not None:  # Only FA layers leave late checks.
            self.finish_checks(graphs)

    def run_method(
        self, model: nn.Module, name: str, method: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Runs a method of the model as a pass, unless it is part of one."""
        if self.running() is not None or dry_run_of(model) is not None:
            return method(model, *args, **kwargs)
        output = None
        try:
            if name == "forward":
                args, kwargs = self.enter(model, args, kwargs)
            elif not _is_replay():
                self.local.running = running = self._outside_call(model)
                running.root = model
                running.count_steps(self.totals[name], model, args, kwargs)
            output = method(model, *args, **kwargs)
            if name == "forward":
                self.check(model, args, kwargs, output)
            elif (ended := self.running()) is not None:
                ended.check_steps()
        finally:
            if self.running() is not None:
                self.leave(model, args, output)
        return output

    def finish_checks(self, graphs: PassGraphs) -> None:
        graphs.finish_checks()
        added, graphs.late_checks = graphs.late_checks, []
        self._finish_late_checks(added)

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

    def pass_of(self, part: nn.Module, name: str) -> ForwardPass | None:
        """Returns the pass in which the layer `name` runs, or None in a replay or a dry run.

        Outside `model(...)`, that is the running call of a method, within the same `graphs` block.
        It begins anew when the layers, having come to their last, start over.
        """
        if dry_run_of(part) is not None:
            return None
        if (running := self.running()) is not None:
            return None if running.batches is None else running
        if _is_replay():
            return None
        if torch.compiler.is_compiling():
            return self._outside_call(None)
        caller = find_caller(part, lambda owner: context_of(owner) is self)
        running = caller.notes.get(key := f"oversquash_ext pass {id(self)}")
        if running is not None and running.block is current_block():
            is_first = running.layers[:1] == [name] and not running.steps_of(name)
            if not (running.runs and is_first):
                return running
        caller.notes[key] = running = self._outside_call(caller.model)
        return running

    def _outside_call(self, model: nn.Module | None) -> ForwardPass:
        assert self.rules is not None
        running = ForwardPass(model, PassGraphs(is_running=False), current_block())
        running.batches = BatchContext(self.rules, {}, {}, running.block)
        return running

    def batches_of(self, running: ForwardPass) -> BatchContext:
        """A block that began within the pass comes before the pass's own batch."""
        assert self.rules is not None
        assert running.batches is not None
        block = current_block()
        return (
            running.batches if block is running.block else BatchContext(self.rules, {}, {}, block)
        )

    def graphs(self) -> PassGraphs:
        running = self.running()
        return PassGraphs(is_running=False) if running is None else running.graphs

    def keep(self, running: ForwardPass, replay: Replay, edges: Any, nodes: Any) -> None:
        """Records what a layer ran on, if activation checkpointing may run it again."""
        if torch.compiler.is_compiling():
            return
        is_loose = running.block is not None or not running.graphs.is_running
        is_checkpointed = running.has_grad and (
            tensors.saved_tensor_hook() is not None or not (is_loose or torch.is_grad_enabled())
        )
        if is_checkpointed or (is_loose and tensors.is_in_function_forward()):
            checksum = checksum_of(nodes) if is_loose or running.expected else None
            replay = replay._replace(address=address_of(edges), checksum=checksum)
            if running.graphs.is_running:
                running.replays.append(replay)
            if is_loose:
                self.loose_replays.append(replay)

    def replayed(self, name: str, edges: Any, nodes: Any) -> Replay:
        """Returns what a layer ran on in the forward pass that checkpointing now repeats."""
        outer = getattr(self.local, "running", None)
        replays = tensors.tag_of_running_node(id(self)) or ([] if outer is None else outer.replays)
        found = replays or list(self.loose_replays)
        return find_replay(found, name, edges, nodes, is_same_pass=bool(replays))


def _is_replay() -> bool:
    """Whether the backward pass runs this code, outside any block of its own."""
    is_backward = not torch.compiler.is_compiling() and tensors.backward_pass_id() != -1
    return is_backward and current_block() is None


def context_of(model: nn.Module) -> ModelContext | None:
    for hook in pre_hooks(model):
        if getattr(hook, "__func__", None) is ModelContext.enter:
            return hook.__self__  # type: ignore[attr-defined]
    return None
