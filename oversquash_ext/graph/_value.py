"""What all graphs share: they move as tensors do, and any CUDA stream may read them."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import stream_key
from oversquash_ext.graph._cache import built_for_training
from oversquash_ext.graph._transfers import is_capturing

Move = Callable[[Tensor], Tensor]


class _Readers:
    """The stream that wrote a graph's arrays, and those that have waited for it."""

    def __init__(self, arrays: list[Tensor]) -> None:
        self.arrays, self.device = arrays, arrays[0].device
        self.writer = torch.cuda.current_stream(self.device)
        self.joined = {stream_key(self.device)}

    def join(self) -> None:
        key = stream_key(self.device)
        # A capture may not wait for work outside it. torch.cuda.graph waits before it begins.
        if key in self.joined or is_capturing(self.device):
            return
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self.writer)
        for array in self.arrays:  # Or the writer could reuse them while this stream still reads.
            array.record_stream(stream)
        self.joined.add(key)


class GraphValue:
    # No ABC: that would make each `isinstance` of a graph a call into Python.
    _FIELDS: tuple[str, ...]
    _readers: _Readers | None = None
    # What belongs to one process, and is not pickled.
    _LOCAL = ("_readers", "_cache")

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def _map(self, move: Move) -> Self:
        """A graph of `move(array)` for each array."""

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Moves the graph to a device, without checking or sorting it again.

        Args:
            device: where to.
            non_blocking: lets the host go on during a copy to a GPU, as for a tensor. A copy to the
                CPU is always complete.

        Returns:
            The same graph on `device`, which is this very object if it is there already.

        Examples:
            >>> graph = ox.Complete.from_sizes([2, 1])
            >>> graph.to("cpu") is graph
            True
        """
        device = torch.device(device)
        if device == self.device:
            return self
        non_blocking = non_blocking and device.type != "cpu"
        return self._moved(lambda array: array.to(device, non_blocking=non_blocking))

    def cpu(self) -> Self:
        """Moves the graph to the CPU.

        Returns:
            The same graph on the CPU.

        Examples:
            >>> ox.Complete.from_sizes([2, 1]).cpu().device
            device(type='cpu')
        """
        return self.to("cpu")

    def cuda(
        self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> Self:
        """Moves the graph to a GPU.

        Args:
            device: by default the current GPU.
            non_blocking: as in `to`.

        Returns:
            The same graph on that GPU.

        Examples:
            >>> graph = ox.Complete.from_sizes([2, 1])
            >>> graph = graph.cuda() if torch.cuda.is_available() else graph
        """
        return self.to("cuda" if device is None else device, non_blocking)

    def pin_memory(self) -> Self:
        """Copies the graph to page-locked memory. `DataLoader(pin_memory=True)` calls this.

        Returns:
            The same graph, ready for a copy to a GPU that does not block.

        Examples:
            >>> graph = ox.Complete.from_sizes([2, 1])
            >>> if torch.cuda.is_available():
            ...     graph = graph.pin_memory().cuda(non_blocking=True)
        """
        return self._moved(Tensor.pin_memory)

    def is_pinned(self) -> bool:
        """Tells whether the graph lies in page-locked memory.

        Returns:
            True if all its arrays do.

        Examples:
            >>> ox.Complete.from_sizes([2, 1]).is_pinned()
            False
        """
        return all(array.is_pinned() for array in self._arrays() if array.numel())

    def _moved(self, move: Move) -> Self:
        self._join_stream()
        return built_for_training(lambda: self._map(move))._published()

    def _arrays(self) -> list[Tensor]:
        arrays = []

        def note(array: Tensor) -> Tensor:
            arrays.append(array)
            return array

        self._map(note)
        return arrays

    def _copy(self) -> Self:
        """Shares the arrays, and nothing that was derived from them."""
        copy = object.__new__(type(self))
        for name in (*self._FIELDS, "_readers"):  # torch 2.11 cannot trace vars().
            setattr(copy, name, getattr(self, name))
        return copy

    def _published(self) -> Self:
        """Notes which stream wrote the arrays. For every graph that users get to hold."""
        is_on_gpu = self.device.type == "cuda" and not torch.compiler.is_compiling()
        self._readers = _Readers(self._arrays()) if is_on_gpu else None
        return self

    def _join_stream(self) -> None:
        """Lets the current stream read the arrays. Every public use of a graph starts with it."""
        if not torch.compiler.is_compiling() and self._readers is not None:
            self._readers.join()

    def __getstate__(self) -> dict[str, Any]:
        self._join_stream()
        return {name: value for name, value in vars(self).items() if name not in self._LOCAL}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._published()
