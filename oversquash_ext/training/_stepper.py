"""One optimiser step: accumulation, mixed precision, and the split between ranks."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training._batch_norm import BatchNorm
from oversquash_ext.training._task import PRECISIONS, Task


class Stepper:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        self.scaler = torch.amp.GradScaler(device.type, enabled=task.precision == "float16")
        self.model, self.norms = task.model, []
        if ranks.count() > 1:
            self.norms = [module for module in self.model.modules() if type(module) is BatchNorm]
            self.model = DistributedDataParallel(task.model)

    def autocast(self) -> AbstractContextManager[object]:
        dtype = PRECISIONS[self.task.precision]
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def step(self, batches: Sequence[Tensor]) -> dict[str, float]:
        """Returns the task's sums over all ranks. A non-finite loss changes no weight."""
        examples = sum(map(len, batches))
        self.task.optimizer.zero_grad()
        sums = []
        for batch in batches:
            part, copies = self._own_part(batch)
            with self.autocast():
                measured = self.task.measure(self.model, part)
            # DistributedDataParallel averages the ranks' gradients.
            self.scaler.scale(measured["loss"] * (ranks.count() / copies / examples)).backward()
            sums.append(torch.stack([sum.detach().double() for sum in measured.values()]) / copies)
        totals = ranks.total(sum(sums[1:], sums[0])).tolist()
        if all(map(math.isfinite, totals)):
            self._update(examples)
        return dict(zip(measured, totals, strict=True)) | {"examples": examples}

    def _own_part(self, batch: Tensor) -> tuple[Tensor, int]:
        """This rank's examples, and how many ranks have them: all, if they are too few to split."""
        splits = len(batch) >= ranks.count() > 1
        for norm in self.norms:
            norm.spans_ranks = splits
        return (batch[ranks.own() :: ranks.count()], 1) if splits else (batch, ranks.count())

    def _update(self, examples: int) -> None:
        task = self.task
        self.scaler.unscale_(task.optimizer)
        task.prepare_update(examples)
        self.scaler.step(task.optimizer)
        self.scaler.update()
