"""Runs calls on a Dask cluster. Its scheduler sees only bytes, and its workers only supervise."""

import math
import pickle
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, wait
from functools import partial
from typing import Any, NamedTuple

import distributed

from oversquash_ext._common.errors import UserError
from oversquash_ext.training import _cores as cores
from oversquash_ext.training._processes import Processes, unpack
from oversquash_ext.training._task import Settings

_IDLE_SECONDS = 3  # Then a process gives its memory back.
_CLOSED = (distributed.Status.closing, distributed.Status.closed)


class Demand(NamedTuple):
    """What a sweep asks of each worker."""

    runs: int
    cluster_threads: int  # When the sweep began.
    threads: int | None  # For each run, if the user chose.
    is_on_gpu: bool

    def divide(self, worker_threads: int, available: int) -> tuple[int, int]:
        """How many runs a worker trains at once, and the threads of each."""
        usable = min(worker_threads, available)
        if self.is_on_gpu:  # They would compete for its memory.
            return 1, usable
        at_once = max(usable // (self.threads or 1), 1)
        due = math.ceil(self.runs * worker_threads / max(self.cluster_threads, worker_threads))
        return at_once, usable // min(at_once, due)


class DaskProcesses(Executor):
    def __init__(self, address: str, runs: int, settings: Settings) -> None:
        try:
            self._client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        threads = sum(self._client.nthreads().values())
        self._demand = Demand(runs, threads, settings.threads, settings.device != "cpu")
        self._tasks = self._client.get_executor(pure=False)
        self._first_tries: set[Future[bytes]] = set()
        self._alone = threading.Lock()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = pickle.dumps(partial(fn, *args, **kwargs))
        task, outcome = pickle.dumps(_OnLoad(_supervise, call, self._demand)), Future[Any]()

        def ended(first_try: Future[bytes]) -> None:
            self._first_tries.discard(first_try)
            if _lost_its_workers(first_try):
                again = partial(self._try_alone, task)
                threading.Thread(target=_settle, args=(outcome, again), daemon=True).start()
            else:
                _settle(outcome, first_try.result)

        self._first_tries.add(first_try := self._send(task))
        first_try.add_done_callback(ended)
        return outcome

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Leaves the cluster, whose workers then end what they were running for us."""
        self._client.close()

    def _send(self, task: bytes) -> Future[bytes]:
        return self._tasks.submit(pickle.loads, task, key=f"oversquash-{uuid.uuid4().hex}")

    def _try_alone(self, task: bytes) -> bytes:
        """Dask gives up on every task of a worker that keeps dying, the innocent ones too."""
        with self._alone:
            wait(self._first_tries.copy())
            return self._send(task).result()


class _OnLoad:
    """A call that happens when it is unpickled. A scheduler imports what a task names."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def _lost_its_workers(task: Future[bytes]) -> bool:
    return not task.cancelled() and isinstance(task.exception(), distributed.KilledWorker)


def _settle(outcome: Future[Any], get_reply: Callable[[], bytes]) -> None:
    try:
        outcome.set_result(unpack(_explained(get_reply)))
    except Exception as error:
        outcome.set_exception(error)


def _explained(get_reply: Callable[[], bytes]) -> bytes:
    try:
        return get_reply()
    except distributed.KilledWorker as error:
        raise UserError(
            "its Dask workers kept dying, even when it ran alone; see the log of the last, "
            f"{error.last_worker.address}"
        ) from error
    except ImportError as error:
        raise UserError(
            f"a Dask worker needs this version of oversquash-ext, and says: {error}"
        ) from error
    except CancelledError as error:
        raise UserError("the Dask scheduler cancelled it, or is gone") from error


# In a worker's process: the turns and the children for each way of dividing its cores.
_POOLS: dict[tuple[str, int, int], tuple[threading.Semaphore, Processes]] = {}


def _supervise(call: bytes, demand: Demand) -> bytes:
    """Runs in a thread of a Dask worker. Threads would share the GIL and torch's random state."""
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    at_once, threads = demand.divide(worker.state.nthreads, cores.available())
    fresh = threading.Semaphore(at_once), Processes(threads)
    turn, processes = _POOLS.setdefault((worker.id, at_once, threads), fresh)

    def is_wanted() -> bool:
        return task.state != "cancelled" and worker.status not in _CLOSED

    try:
        with turn:
            return processes.call(call, is_wanted)
    except CancelledError:
        raise distributed.Reschedule from None  # If anyone still waits for it.
    finally:
        cleaner = threading.Timer(_IDLE_SECONDS, processes.end_idle, [_IDLE_SECONDS])
        cleaner.daemon = True
        cleaner.start()
