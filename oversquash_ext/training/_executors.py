"""Where a sweep's runs go. Both are `concurrent.futures` executors that outlive a dead worker."""

import multiprocessing
import multiprocessing.connection
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from types import ModuleType
from typing import Any

from tqdm import tqdm

from oversquash_ext._common.errors import UserError

ATTEMPTS = 3
_STARTING = threading.Lock()


class LocalProcesses(Executor):
    """Runs calls in processes, with a pool for each: in a shared one, a death fails all calls."""

    def __init__(self, workers: int) -> None:
        self._waiters = ThreadPoolExecutor(workers)
        self._idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
        self._stop = multiprocessing.get_context("spawn").Pipe(duplex=False)
        for _ in range(workers):
            self._idle.put(self._new_pool())

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._waiters.submit(self._call, fn, *args, **kwargs)

    def close(self) -> None:
        """Ends the workers at once. What they were running resumes from its checkpoint."""
        self._waiters.shutdown(wait=False, cancel_futures=True)
        self._stop[1].close()
        self._waiters.shutdown()
        while not self._idle.empty():
            self._idle.get().shutdown()

    def _new_pool(self) -> ProcessPoolExecutor:
        # A forked child would inherit neither OpenMP's threads nor CUDA.
        spawn = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, spawn, _live_while_open, (self._stop[0],))

    def _call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        pool = self._idle.get()
        try:
            for _ in range(ATTEMPTS):
                try:
                    with _main_hidden():
                        future = pool.submit(fn, *args, **kwargs)
                    return future.result()
                except BrokenProcessPool:
                    if self._stop[1].closed:
                        raise
                    pool.shutdown()
                    pool = self._new_pool()
            raise UserError(f"its worker died {ATTEMPTS} times; it may need more memory")
        finally:
            self._idle.put(pool)


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Keeps a worker that starts now from running the user's script, which may have no guard."""
    with _STARTING:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def _live_while_open(pipe: Any) -> None:
    """Ends this worker when the pipe closes, as it also does if the sweep is killed."""

    def watch() -> None:
        multiprocessing.connection.wait([pipe])
        os._exit(1)

    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which that exit would leak.
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def executor_for(workers: int, dask_address: str | None) -> Iterator[Executor]:
    if dask_address is None:
        with closing(LocalProcesses(workers)) as executor:
            yield executor
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise UserError("--dask needs: pip install 'oversquash-ext[dask]'") from error
    try:
        client = Client(dask_address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot reach a Dask scheduler at {dask_address}: {error}") from error
    with client:
        yield client.get_executor(pure=False)  # Dask itself reruns a dead worker's calls.
