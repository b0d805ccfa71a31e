"""The training loop. It can stop after any step, and goes on from there to the same end."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.seeds import derive_seed, seeded_generator
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training._cores import within_share
from oversquash_ext.training._display import Display
from oversquash_ext.training._folder import CHECKPOINT, RunFolder, claim, versions
from oversquash_ext.training._stepper import Stepper
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME, Settings, Task

Value = TypeVar("Value")


@dataclass
class Progress:
    history: list[Record] = field(default_factory=list)  # A row for each finished period.
    step: int = 0  # Within the period.
    sums: dict[str, float] = field(default_factory=dict)  # Over those steps.
    seconds: float = 0
    stopped: str | None = None
    starts: list[Record] = field(default_factory=list)  # The software and hardware of each start.

    def running(self) -> dict[str, float]:
        sums = {key: value for key, value in self.sums.items() if key != "examples"}
        return {f"train_{key}": value / self.sums["examples"] for key, value in sums.items()}


def is_settled(result: Record, settings: Settings) -> bool:
    """Whether running again would add nothing."""
    has_time = settings.minutes is None or result["seconds"] < 60 * settings.minutes
    return not (result["stopped"] == OUT_OF_TIME and has_time)


def settle(
    path: Path, experiment: str, config: Record, settings: Settings, run: Callable[[], Record]
) -> Record:
    """Claims the folder. Returns its result if that is settled, and else stores that of `run`."""
    with claim(path, experiment, config) as folder:
        result = folder.result()
        if result is not None and is_settled(result, settings):
            return result
        threads = torch.get_num_threads()
        try:
            result = run()
        finally:
            torch.set_num_threads(threads)
        folder.save_result(result)
        return result


def train(
    path: Path,
    experiment: str,
    config: Record,
    settings: Settings,
    make_task: Callable[[], Task],
    **notes: object,
) -> Record:
    """Starts or resumes the training in a folder. Saves and returns its result, with `notes`."""

    def run() -> Record:
        return _Loop(make_task(), RunFolder(path), settings).run() | notes

    return settle(path, experiment, config, settings, run)


class _Loop:
    def __init__(self, task: Task, folder: RunFolder, settings: Settings) -> None:
        self.task, self.folder, self.settings = task, folder, settings
        self.device = torch.device(settings.device)
        self.stepper = Stepper(task, self.device)
        self.progress = Progress()
        if (checkpoint := folder.checkpoint()) is not None:
            self._restore(checkpoint)
        self._record_start()
        self.saved_at = self.progress.seconds
        self.clock_zero = time.monotonic() - self.progress.seconds

    def run(self) -> Record:
        task, progress = self.task, self.progress
        display = Display(task.label, self.folder.path, progress.history, self.settings)
        stopped = progress.stopped
        with closing(display):
            while stopped is None:
                stopped = self._run_period(display)
        # After a non-finite loss, the last checkpoint is worth more than the present weights.
        if stopped == DIVERGED:
            self.folder.save_metrics(progress.history)
        else:
            self._save()
        return self._without_training(lambda: task.outcome(progress.running())) | {
            "stopped": stopped,
            "periods": len(progress.history),
            "steps_into_period": progress.step,
            "seconds": progress.seconds,
            "starts": progress.starts,
        }

    def _run_period(self, display: Display) -> str | None:
        task, progress = self.task, self.progress
        period = len(progress.history)
        steps = task.steps(period, seeded_generator(task.seed, "order", period))
        task.model.train()
        while progress.step < len(steps):
            self._seed(period, progress.step, ranks.own())
            sums = self.stepper.step(steps[progress.step])
            if not all(map(math.isfinite, sums.values())):
                return DIVERGED
            progress.sums = {key: progress.sums.get(key, 0) + sums[key] for key in sums}
            progress.step += 1
            display.step_ended(period * len(steps) + progress.step, task.max_periods * len(steps))
            if progress.step < len(steps) and self._is_out_of_time():
                return OUT_OF_TIME

        row = {"period": period + 1, **progress.running(), **self._without_training(task.evaluate)}
        if not all(map(math.isfinite, row.values())):
            return DIVERGED
        row |= {"learning_rate": task.optimizer.param_groups[0]["lr"], "seconds": progress.seconds}
        progress.history.append(row)
        progress.step, progress.sums = 0, {}
        progress.stopped = task.review(row)
        if progress.stopped is None and period + 1 == task.max_periods:
            progress.stopped = "last epoch"
        display.period_ended(row)
        is_out_of_time = self._is_out_of_time()
        return progress.stopped or (OUT_OF_TIME if is_out_of_time else None)

    def _is_out_of_time(self) -> bool:
        """Reads the first rank's clock, and saves a checkpoint when one is due."""
        seconds = ranks.from_first(lambda: time.monotonic() - self.clock_zero)
        self.progress.seconds = seconds
        if seconds - self.saved_at >= self.settings.checkpoint_seconds:
            self._save()
        return self.settings.minutes is not None and seconds >= 60 * self.settings.minutes

    def _without_training(self, work: Callable[[], Value]) -> Value:
        self._seed(len(self.progress.history), "evaluation")
        self.task.model.eval()
        with torch.no_grad(), self.stepper.autocast():
            return ranks.from_first(work)

    def _seed(self, *position: object) -> None:
        seed = derive_seed(self.task.seed, *position)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)

    def _record_start(self) -> None:
        starts, is_cuda = self.progress.starts, self.device.type == "cuda"
        # torch's own sums round differently with another number of threads.
        if threads := self.settings.threads or (starts and within_share(starts[-1]["threads"])):
            torch.set_num_threads(threads)
        start = versions() | {
            "device": torch.cuda.get_device_name(self.device) if is_cuda else "cpu",
            "threads": torch.get_num_threads(),
            "ranks": ranks.count(),
        }
        if start not in starts[-1:]:
            starts.append(start)

    def _parts(self) -> Record:
        task = self.task
        parts = {"model": task.model, "optimizer": task.optimizer, "scaler": self.stepper.scaler}
        return parts if task.scheduler is None else parts | {"scheduler": task.scheduler}

    def _save(self) -> None:
        states = {name: part.state_dict() for name, part in self._parts().items()}
        self.folder.save_checkpoint(
            states | {"memory": self.task.memory, "progress": vars(self.progress)}
        )
        self.saved_at = self.progress.seconds

    def _restore(self, checkpoint: Record) -> None:
        try:
            for name, part in self._parts().items():
                part.load_state_dict(checkpoint[name])
            self.task.memory = checkpoint["memory"]
            self.progress = Progress(**checkpoint["progress"])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            path = self.folder.path / CHECKPOINT
            raise UserError(f"{path} does not belong to this run: {error}") from error
