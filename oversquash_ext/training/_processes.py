"""Runs calls in child processes, so that one call's crash or broken CUDA context harms no other.

These are not `multiprocessing`'s. A Dask worker, being a daemon, may not start those, and they
would run the user's script again.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

import cloudpickle
from tqdm import tqdm

from oversquash_ext._common.errors import UserError
from oversquash_ext.training import _cores as cores

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection

    def _handing_over(handle: int) -> dict[str, Any]:
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}

else:
    from multiprocessing.connection import Connection

    def _handing_over(handle: int) -> dict[str, Any]:
        return {"pass_fds": [handle]}


ATTEMPTS = 3
_POLL_SECONDS = 0.1
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_RETURNED, _RAISED = b"=", b"!"  # A reply's first byte. A pickle follows.
# Ctrl-C reaches the children too, but it is for their parent to end them.
_PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
_, pipe, threads, *sys.path[:] = sys.argv
from {__name__} import serve
serve(int(pipe), int(threads))
"""


class Processes:
    """Children with `threads` each, for several callers. A child is kept until a call fails."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._idle: dict[_Child, float] = {}  # Since when.
        self._lock = threading.Lock()

    def call(self, request: bytes, is_wanted: Callable[[], bool]) -> bytes:
        """Runs a pickled function without arguments. Returns a reply for `unpack`."""
        for _ in range(ATTEMPTS):
            if not is_wanted():
                raise CancelledError
            child, reply = self._take(), b""
            try:
                reply = child.ask(request, is_wanted)
            finally:
                # Any error may be, or hide, one of CUDA's that lasts as long as the process.
                if reply.startswith(_RETURNED):
                    with self._lock:
                        self._idle[child] = time.monotonic()
                else:
                    child.end()
            if reply:
                return reply
        return _raised(UserError(f"its worker died {ATTEMPTS} times, {child.cause_of_death()}"))

    def end_idle(self, for_seconds: float = 0) -> None:
        with self._lock:
            for child, since in list(self._idle.items()):
                if time.monotonic() - since >= for_seconds:
                    del self._idle[child]
                    child.end()

    def _take(self) -> "_Child":
        with self._lock:
            if self._idle:
                return self._idle.popitem()[0]
        return _Child(self._threads)


def unpack(reply: bytes) -> Any:
    """Returns what the call returned, or raises what it raised."""
    value = pickle.loads(reply[1:])
    if reply.startswith(_RAISED):
        raise value
    return value


class _Child:
    def __init__(self, threads: int) -> None:
        self._pipe, theirs = Pipe()
        arguments = map(str, [theirs.fileno(), threads, *sys.path])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                env=os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads)),
                **_handing_over(theirs.fileno()),
            )

    def ask(self, request: bytes, is_wanted: Callable[[], bool]) -> bytes:
        """Returns the reply, or nothing if the process dies."""
        with suppress(EOFError, OSError):
            self._pipe.send_bytes(request)
            while not self._pipe.poll(_POLL_SECONDS):
                if not is_wanted():
                    raise CancelledError
                if self._process.poll() is not None:  # A fork of it may hold the pipe open.
                    return b""
            return self._pipe.recv_bytes()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # For its own exit status: the pipe closes first.
        return b""

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def cause_of_death(self) -> str:
        status = self._process.returncode
        if status >= 0:
            return f"with exit status {status}"
        advice = "; it may need more memory" if -status == signal.SIGKILL else ""
        return f"of signal {-status} ({signal.strsignal(-status)}){advice}"


def serve(descriptor: int, threads: int) -> None:
    """A child's life. It ends when the pipe closes, as it also does if the parent is killed."""
    pipe, requests = Connection(descriptor), queue.SimpleQueue[bytes]()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                requests.put(pipe.recv_bytes())
        os._exit(1)

    cores.take_share(threads)
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which a kill would leak.
    threading.Thread(target=listen, daemon=True).start()
    while True:
        pipe.send_bytes(_answer(requests.get()))


def _answer(request: bytes) -> bytes:
    try:
        return _RETURNED + pickle.dumps(pickle.loads(request)())
    except Exception as error:
        error.add_note(f"In the worker:\n{traceback.format_exc()}")
        return _raised(error)


def _raised(error: Exception) -> bytes:
    try:
        pickle.loads(content := cloudpickle.dumps(error))
    except Exception:  # It holds something that cannot travel, or has a constructor of its own.
        content = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return _RAISED + bytes(content)
