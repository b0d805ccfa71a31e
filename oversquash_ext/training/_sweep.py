"""Carries out many runs side by side. One run's failure does not end the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext.training._executors import executor_for
from oversquash_ext.training._folder import stored_result
from oversquash_ext.training._loop import is_settled
from oversquash_ext.training._run import Run, execute
from oversquash_ext.training._task import DIVERGED, Settings

Call = TypeVar("Call", bound=tuple[Any, ...])
_ACCURACIES = ("train_accuracy", "test_accuracy", "seen_accuracy", "unseen_accuracy")
_SCORES = (*_ACCURACIES, "test_error")
# Of each run's result.
_KEPT = (*_SCORES, *(f"{score}_without_repeats" for score in _SCORES), "least_width", "stopped")


class Job(NamedTuple):
    run: Run
    folder: Path
    settings: Settings


def sweep(jobs: list[Job], workers: int, dask_address: str | None, quiet: bool) -> list[Record]:
    """Runs the jobs that have no settled result yet, and returns a row for every job."""
    rows, waiting = {}, []
    for job in jobs:
        try:
            result = stored_result(job.folder, job.run.experiment, job.run.record)
        except UserError as error:
            rows[job.folder] = _failed(job, str(error))
            continue
        if result is not None and is_settled(result, job.settings):
            rows[job.folder] = _row(job, "skipped", result)
        else:
            waiting.append(job)
    shared = replace(jobs[0].settings, quiet=quiet)
    with in_workers(execute, waiting, workers, dask_address, shared) as ended:
        for job, future in ended:
            rows[job.folder] = _collect(job, future)
    return [rows[job.folder] for job in jobs]


@contextmanager
def in_workers(
    work: Callable[..., Any],
    calls: Sequence[Call],
    workers: int,
    dask_address: str | None,
    settings: Settings,
) -> Iterator[Iterable[tuple[Call, Future[Any]]]]:
    """Calls `work` with each tuple of arguments. Yields the calls, in the order that they end."""
    if not calls:
        yield ()
        return
    with executor_for(workers, dask_address, len(calls), settings) as executor:
        futures = {executor.submit(work, *call): call for call in calls}
        done = tqdm(as_completed(futures), total=len(futures), unit="run", disable=settings.quiet)
        yield ((futures[future], future) for future in done)


def _collect(job: Job, future: Future[Record]) -> Record:
    try:
        return _row(job, "done", future.result())
    except UserError as error:
        return _failed(job, str(error))
    except Exception as error:
        return _failed(job, f"{type(error).__name__}: {error}")


def _row(job: Job, status: str, result: Record) -> Record:
    if result["stopped"] == DIVERGED:
        return _failed(job, DIVERGED)
    return {"name": job.run.name, "status": status} | {k: result[k] for k in _KEPT if k in result}


def _failed(job: Job, error: str) -> Record:
    return {"name": job.run.name, "status": "failed", "error": error}
