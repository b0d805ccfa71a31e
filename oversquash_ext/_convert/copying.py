"""Copies a model or its input for a trial run, which must leave the original as it is."""

import copy
import random
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Copied = TypeVar("Copied")


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` pass tensors that are part of an autograd graph, compressed or lazy."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and isinstance(args[0], nn.UninitializedBuffer):
            kind: Any = nn.UninitializedBuffer  # Its stub lacks these arguments.
            return kind(device=args[0].device, dtype=args[0].dtype)
        if func is Tensor.__deepcopy__ and (not args[0].is_leaf or _is_compressed(args[0])):
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _is_compressed(tensor: Tensor) -> bool:
    return tensor.layout not in (torch.strided, torch.sparse_coo)


def trial_copy(value: Copied, substitutes: dict[int, Any] | None = None) -> Copied:
    """Returns a deep copy. `substitutes` replaces objects, by their identity."""
    with _Detaching():
        return copy.deepcopy(value, dict(substitutes or {}))


@contextmanager
def random_streams_kept(cards: Iterable[int]) -> Iterator[None]:
    """Puts back the generators of Python, NumPy and torch, with those of the CUDA `cards`."""
    of_python, of_numpy = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=cards):
            yield
    finally:
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)


@contextmanager
def apart_from_the_program(module: nn.Module) -> Iterator[None]:
    """Keeps a trial from moving the random streams, and from saving tensors for a checkpoint."""
    with (
        random_streams_kept({own.get_device() for own in module.parameters() if own.is_cuda}),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def drawn_so_far() -> Any:
    """Returns a value that changes whenever Python or NumPy draws a random number."""
    of_numpy: Any = numpy.random.get_state()
    return random.getstate(), of_numpy[1].tobytes(), of_numpy[2]


def plain_settings(modules: Iterable[nn.Module], arguments: Mapping[Any, Any]) -> tuple[Any, ...]:
    """Returns the counts and switches of modules and of a call, on which its steps may depend."""
    held = [own for module in modules for name, own in vars(module).items() if name[0] != "_"]
    given = [(name, own if type(own) is str else own is None) for name, own in arguments.items()]
    values = [own for value in (*held, *arguments.values()) for own in _entries(value)]
    return *given, *(own for own in values if type(own) in (int, bool))


def _entries(value: Any) -> Iterable[Any]:
    """Opens a configuration: a dict or a namespace."""
    if isinstance(value, Mapping):
        return value.values()
    is_namespace = isinstance(value, (Namespace, SimpleNamespace)) or is_dataclass(value)
    return getattr(value, "__dict__", {}).values() if is_namespace else [value]
