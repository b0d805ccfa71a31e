"""Where a sweep's runs go: to processes of our own, here or below the workers of a Dask cluster."""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext.training import _cores as cores
from oversquash_ext.training._processes import Processes, unpack
from oversquash_ext.training._task import Settings


class LocalProcesses(Executor):
    """Runs calls in processes that divide the available cores."""

    def __init__(self, workers: int) -> None:
        share = min(max(cores.available() // workers, 1), torch.get_num_threads())
        self._processes = Processes(share)
        self._waiters = ThreadPoolExecutor(workers)
        self._is_closed = threading.Event()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._waiters.submit(self._call, partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the workers at once. What they were running resumes from its checkpoint."""
        self._is_closed.set()
        self._waiters.shutdown(cancel_futures=True)
        self._processes.end_idle()

    def _call(self, call: Callable[[], Any]) -> Any:
        reply = self._processes.call(pickle.dumps(call), lambda: not self._is_closed.is_set())
        return unpack(reply)


def executor_for(workers: int, dask_address: str | None, runs: int, settings: Settings) -> Executor:
    if dask_address is None:
        return LocalProcesses(workers)
    try:
        from oversquash_ext.training._dask import DaskProcesses
    except ImportError as error:
        raise UserError("--dask needs: pip install 'oversquash-ext[dask]'") from error
    return DaskProcesses(dask_address, runs, settings)
