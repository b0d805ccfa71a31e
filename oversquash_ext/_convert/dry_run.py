"""Runs a copy of a model on its real edges, to see which graph layers run, and what feeds each."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oversquash_ext._compat.tensors import tree_leaves, viewed_tensor
from oversquash_ext._convert.batches import is_data
from oversquash_ext._convert.copying import apart_from_the_program, drawn_so_far, trial_copy
from oversquash_ext._convert.state.attributes import preserved
from oversquash_ext._convert.state.trials import kept_out_of_copies

_local = threading.local()


@dataclass
class SeenCall:
    name: str
    layer: nn.Module
    inputs: list[Tensor]
    fed_by: set[int]  # the numbers of earlier calls
    steps: int = 0


class DryRun(TorchFunctionMode):
    """Follows values, not gradients, so a `detach` or an `argmax` does not end a chain."""

    def __init__(self, model: nn.Module, layers: Iterable[str]) -> None:
        super().__init__()
        self.modules = set(model.modules())
        self.calls: list[SeenCall] = []
        self.used: set[int] = set()  # the calls that feed the output
        self.draws_numbers = False  # from the generators of Python or NumPy
        self._origins, self._within = WeakIdKeyDictionary(), set[int]()
        for name in layers:
            layer = model.get_submodule(name)
            layer.register_forward_pre_hook(partial(self._begin, name), with_kwargs=True)
            layer.register_forward_hook(self._end)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        out, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = [own for own in tree_leaves((args, kwargs)) if isinstance(own, Tensor)]
        origins = self.origins_of(given) | self._within
        if name == "__setitem__" or (name.endswith("_") and given and out is given[0]):
            self._mark([given[0], viewed_tensor(given[0])], origins)
        elif not (name.endswith("_like") or name.startswith("new_")):
            self._mark((own for own in tree_leaves(out) if not _is_among(own, given)), origins)
        return out

    def origins_of(self, tensors: Iterable[Tensor]) -> set[int]:
        return set().union(*(self._origins.get(own, ()) for own in tensors))

    def _mark(self, results: Iterable[Any], origins: set[int]) -> None:
        self._origins.update((own, origins) for own in results if isinstance(own, Tensor))

    def _begin(self, name: str, layer: nn.Module, *given: Any) -> None:
        inputs, self._within = tensors_in(given), {len(self.calls)}
        self.calls.append(SeenCall(name, layer, inputs, self.origins_of(inputs)))

    def _end(self, layer: nn.Module, args: Any, output: Any) -> None:
        call = self.calls[-1]  # Our kernels bypass this mode.
        results = (own for own in tensors_in(output) if not _is_among(own, call.inputs))
        self._mark(results, call.fed_by | {len(self.calls) - 1})
        call.inputs, self._within = [], set()

    def add_steps(self, layer: nn.Module, count: int) -> None:
        if self.calls and self.calls[-1].layer is layer:
            self.calls[-1].steps += count


def dry_run_of(module: nn.Module) -> DryRun | None:
    """Returns the dry run in which `module` is a copy, if it is one."""
    found = None if torch.compiler.is_compiling() else getattr(_local, "run", None)
    return found if found is not None and module in found.modules else None


def dry_run(
    model: nn.Module, layers: Iterable[str], args: Any, kwargs: Any, method: str = "forward"
) -> DryRun:
    """Leaves the model, its input and the random streams as they are."""
    try:
        return _run(model, layers, (args, kwargs), method, keeps_hooks=False)
    except Exception:  # The model may need its hooks.
        return _run(model, layers, (args, kwargs), method, keeps_hooks=True)


def _run(
    model: nn.Module, layers: Iterable[str], inputs: Any, method: str, *, keeps_hooks: bool
) -> DryRun:
    outer = getattr(_local, "run", None)
    substitutes = kept_out_of_copies(model, keeps_runners=True, keeps_hooks=keeps_hooks)
    with apart_from_the_program(model), preserved(model):
        model, (args, kwargs) = trial_copy((model, inputs), substitutes)
        _local.run = run = DryRun(model, layers)
        drawn = drawn_so_far()
        try:
            with run:
                call = model if keeps_hooks and method == "forward" else getattr(model, method)
                run.used = run.origins_of(tensors_in(call(*args, **kwargs)))
        finally:
            _local.run = outer
        run.draws_numbers = drawn_so_far() != drawn
    return run


def _is_among(value: Any, tensors: list[Tensor]) -> bool:
    return any(value is own for own in tensors)


def tensors_in(values: Any) -> list[Tensor]:
    """Lists the tensors in containers, in a Data and in the attributes of other objects."""
    found = []
    for leaf in tree_leaves(values):
        is_store = is_data(leaf) or hasattr(leaf, "edge_stores")
        held = leaf.to_dict() if is_store and hasattr(leaf, "to_dict") else leaf
        held = getattr(held, "__dict__", held) if not isinstance(held, Tensor) else held
        found += [value for value in tree_leaves(held) if isinstance(value, Tensor)]
    return found
