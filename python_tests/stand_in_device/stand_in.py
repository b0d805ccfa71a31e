"""A pytest plugin that gives a CPU-only torch a stand-in `cuda:0`. It must load before torch does.

See device.cpp for torch's ops, and stand_in_kernels.py for ours. Streams, events and captures only
keep a log here: all work runs at once.
"""

import contextlib
import ctypes
import dataclasses
import itertools
import os
import types

library = ctypes.CDLL(os.environ["OVERSQUASH_STAND_IN"])

import torch  # noqa: E402

library.install()
library.take_log.restype = ctypes.c_char_p
library.bytes_in_use.restype = library.most_bytes_in_use.restype = ctypes.c_int64
CARD = torch.device("cuda", 0)


def log(kind, name):
    library.add_to_log(kind.encode(), name.encode())


@dataclasses.dataclass
class Log:
    """The names of the kernels, of what made the host wait, and of what streams did."""

    launch: list = dataclasses.field(default_factory=list)
    wait: list = dataclasses.field(default_factory=list)
    stream: list = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def logged():
    found = Log()
    library.take_log(True)
    try:
        yield found
    finally:
        for line in library.take_log(False).decode().splitlines():
            kind, name = line.split(" ", 1)
            getattr(found, kind).append(name)


class Stream:
    device, device_index, device_type, stream_id = CARD, 0, 1, 0
    _handles = itertools.count()

    def __init__(self):
        self.cuda_stream = next(self._handles)

    def synchronize(self):
        log("wait", "stream")

    def wait_stream(self, other):
        log("stream", f"{self.cuda_stream} waits for {other.cuda_stream}")


class Event:
    def record(self, stream):
        pass

    def query(self):
        return _state.is_idle

    def synchronize(self):
        log("wait", "event")


_state = types.SimpleNamespace(stream=Stream(), is_capturing=False, is_idle=True)


@contextlib.contextmanager
def _on_stream(stream):
    before, _state.stream = _state.stream, stream
    try:
        yield
    finally:
        _state.stream = before


@contextlib.contextmanager
def lagging():
    """No event completes unless the host waits for it."""
    _state.is_idle = False
    try:
        yield
    finally:
        _state.is_idle = True


@contextlib.contextmanager
def capturing():
    """Like a real capture, it runs on a stream of its own, and fails if the host waits."""
    _state.is_capturing = True
    try:
        with _on_stream(Stream()), logged() as found:
            yield
    finally:
        _state.is_capturing = False
    assert found.wait == found.stream == []


def _with_card_randomness(function):
    def run(*args):
        library.swap_random_states()
        try:
            return function(*args)
        finally:
            library.swap_random_states()

    return run


_seed = _with_card_randomness(lambda seed: torch.default_generator.manual_seed(seed % 2**63 ^ 1))
_PROPERTIES = types.SimpleNamespace(
    name="stand-in", total_memory=4 * 2**30, major=9, minor=0, multi_processor_count=132
)
vars(torch.cuda).update(
    is_available=lambda: True,
    device_count=lambda: 1,
    _lazy_init=lambda: None,
    init=lambda: None,
    _initialized=True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    set_device=lambda device: None,
    _exchange_device=lambda device: 0,
    _maybe_exchange_device=lambda device: 0,
    synchronize=lambda device=None: log("wait", "device"),
    Stream=Stream,
    Event=Event,
    stream=_on_stream,
    current_stream=lambda device=None: _state.stream,
    set_stream=lambda stream: None,
    is_current_stream_capturing=lambda: _state.is_capturing,
    get_device_name=lambda device=None: _PROPERTIES.name,
    get_device_properties=lambda device=None: _PROPERTIES,
    get_device_capability=lambda device=None: (9, 0),
    is_bf16_supported=lambda *args, **kwargs: True,
    empty_cache=lambda: None,
    memory_allocated=lambda device=None: library.bytes_in_use(),
    max_memory_allocated=lambda device=None: library.most_bytes_in_use(),
    reset_peak_memory_stats=lambda device=None: library.reset_most_bytes(),
    default_generators=(types.SimpleNamespace(manual_seed=_seed),),
    manual_seed=_seed,
    manual_seed_all=_seed,
    get_rng_state=_with_card_randomness(lambda *device: torch.get_rng_state()),
    set_rng_state=_with_card_randomness(lambda state, *device: torch.set_rng_state(state)),
)
torch._C._cuda_getCurrentRawStream = lambda device: _state.stream.cuda_stream
torch.Tensor.record_stream = lambda self, stream: log("stream", f"{stream.cuda_stream} holds")
torch.backends.cuda.is_flash_attention_available = lambda: True
torch.__config__.show = lambda: "stand-in"


# A CPU-only torch cannot make a CUDA storage from Python, as copying and loading do.
def _deepcopy(self, memo, original=torch.Tensor.__deepcopy__):
    if not self.is_cuda or type(self) is not torch.Tensor:
        return original(self, memo)
    return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))


def _load_on_card(storage, location):
    if location.startswith("cuda"):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(CARD).untyped_storage()
    return None


torch.Tensor.__deepcopy__ = _deepcopy
torch.serialization.register_package(11, lambda _: None, _load_on_card)

import stand_in_kernels  # noqa: E402

stand_in_kernels.install(log)
