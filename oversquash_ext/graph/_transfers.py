"""Copies between the host and a GPU that make the host wait as seldom as possible."""

import threading

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_current_stream_capturing()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for the work that is queued on a GPU."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    if is_capturing(device):
        raise RuntimeError(
            "A CUDA graph cannot capture a copy from the host. Before the capture, move the "
            f"tensor of shape {list(tensor.shape)} to the GPU, or build the graph that needs it."
        )
    is_plain = not (torch.compiler.is_compiling() or tensor.requires_grad)
    return (tensor.pin_memory() if is_plain else tensor).to(device, non_blocking=True)


class _Fence:
    """The end of the latest readback on a stream. Waiting for it completes the earlier ones too."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.event, self.is_passed = stream, torch.cuda.Event(), False


_latest = threading.local()


class Readback:
    """A copy to the host, which starts now."""

    def __init__(self, tensor: Tensor) -> None:
        self._fence: _Fence | None = None
        if not tensor.is_cuda:
            self._copy = tensor.cpu()
            return
        if is_capturing(tensor.device):
            raise RuntimeError(
                "Checking an index reads it back to the host, which a CUDA graph cannot capture. "
                "Build the Adjacency or the Complete before the capture, and pass that."
            )
        stream = torch.cuda.current_stream(tensor.device)
        fence = getattr(_latest, "fence", None)
        if fence is None or fence.is_passed or fence.stream != stream:
            fence = _latest.fence = _Fence(stream)
        self._copy, self._fence = tensor.to("cpu", non_blocking=True), fence
        fence.event.record(stream)

    def is_ready(self) -> bool:
        """Whether `wait` would return at once."""
        if self._fence is not None and not self._fence.is_passed:
            self._fence.is_passed = self._fence.event.query()
        return self._fence is None or self._fence.is_passed

    def wait(self) -> Tensor:
        if self._fence is not None and not self._fence.is_passed:
            self._fence.event.synchronize()
            self._fence.is_passed = True
        return self._copy
