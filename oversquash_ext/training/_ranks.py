"""The processes of one run under torchrun. Without torchrun there is one."""

import gc
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from oversquash_ext._common.errors import UserError

Value = TypeVar("Value")

# The ranks wait in this group for what the first does alone, such as an evaluation. The default
# group would give up after 10 minutes with NCCL, or 30 with Gloo, as it should in a step. If the
# first rank dies, its sockets close and the wait ends at once.
_patient_group: "dist.ProcessGroup | None" = None
_PATIENCE = timedelta(days=365)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own() -> int:
    return int(os.environ["RANK"]) if is_launched() else 0


def is_first() -> bool:
    return own() == 0


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Joins the other ranks, if there are any. Yields this rank's device."""
    global _patient_group
    if not is_launched():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"each rank needs a GPU of its own, and there is no {device}")
        torch.cuda.set_device(device)
    # Imported later, it would keep the group alive, and gloo's threads could abort the exit.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        _patient_group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield device
    finally:
        _patient_group = None
        gc.collect()  # A DistributedDataParallel in a cycle would keep it alive too.
        dist.destroy_process_group()


def from_first(make: Callable[[], Value]) -> Value:
    """Calls `make` on the first rank, however long it takes. All get its value or `UserError`."""
    if count() == 1:
        return make()
    message: list[Any] = [None]
    if is_first():
        try:
            message[0] = make()
        except UserError as error:
            message[0] = error
    dist.broadcast_object_list(message, src=0, group=_patient_group)
    if isinstance(message[0], UserError):
        raise message[0]
    return message[0]


def total(values: Tensor) -> Tensor:
    """Sums over the ranks, in place."""
    if count() > 1:
        dist.all_reduce(values)
    return values
