"""Keeps graphs, and what is derived from them, so that nothing is sorted twice."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import stream_key, version
from oversquash_ext._compat.tracing import is_traced
from oversquash_ext.graph._transfers import is_capturing

Built = TypeVar("Built")

# A rollout hands a layer new edges at every step, so only its latest few are worth keeping.
ENTRIES_FOR_EACH_USER = 8


def built_for_training(build: Callable[[], Built]) -> Built:
    """Calls `build` outside inference_mode, whose tensors a backward pass could not use."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return build()
    with torch.inference_mode(False):
        return build()


class Source:
    """Recognises a tensor again, unless it was changed in place. It does not keep it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        self.mark = tensor.clone() if tensor.is_inference() else version(tensor)

    def matches(self, tensor: Tensor) -> bool:
        if self.tensor() is not tensor:
            return False
        return self.mark == version(tensor) if type(self.mark) is int else tensor.equal(self.mark)  # type: ignore[arg-type]


class _Entry(NamedTuple):
    value: Any
    sources: list[Source]
    user: Hashable


class GraphCache:
    """Builds each value once for each CUDA stream, fit for any later pass.

    A graph has one for what layers derive from it, and a forward pass has one for the graphs that
    it builds from tensors. Copies and pickles start empty.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, ()

    def __len__(self) -> int:
        return len(self._entries)

    def get(
        self,
        key: Hashable,
        device: torch.device,
        build: Callable[[], Built],
        sources: Sequence[Tensor] = (),
        user: Hashable = None,
    ) -> Built:
        """Returns the value kept under `key`, or builds it.

        A value that is built from `sources` serves while they are unchanged. It is dropped once
        they are freed, or once its `user` has had several newer ones built.
        """
        if torch.compiler.is_compiling():  # The compiler merges repeated builds itself.
            return build()
        place = stream_key(device), key, *map(id, sources)
        entry = self._entries.get(place)
        if entry is not None and all(map(Source.matches, entry.sources, sources)):
            return entry.value
        if is_capturing(device):
            return self._during_capture(place, build, sources)
        value = built_for_training(build)
        # Only a copy can tell whether an inference tensor has changed, and a GPU would wait.
        is_comparable = device.type == "cpu" or not any(map(Tensor.is_inference, sources))
        if is_comparable and not is_traced():
            if sources and self._entries:
                self._make_room(user)
            self._entries[place] = _Entry(value, list(map(Source, sources)), user)
        return value

    def _during_capture(
        self, place: tuple[Any, ...], build: Callable[[], Built], sources: Sequence[Tensor]
    ) -> Built:
        """A capture may read what a warm-up built. What it builds exists only in its replays."""
        for own, entry in list(self._entries.items()):
            if own[1:] == place[1:] and all(map(Source.matches, entry.sources, sources)):
                return entry.value
        return build()

    def _make_room(self, user: Hashable) -> None:
        newer = 0
        for place, entry in reversed(list(self._entries.items())):
            newer += user is not None and entry.user == user
            is_old = entry.user == user and newer >= ENTRIES_FOR_EACH_USER
            if is_old or any(source.tensor() is None for source in entry.sources):
                self._entries.pop(place, None)
