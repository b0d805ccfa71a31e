import functools
import gc
import http.server
import importlib.util
import os
import sys
import threading

import hypothesis
import pytest
import torch

# The simulator's tests run this suite again with another binary, loaded before the package looks.
if binary_path := os.environ.get("OVERSQUASH_TEST_BINARY"):
    spec = importlib.util.spec_from_file_location("oversquash_ext._C", binary_path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

from oversquash_ext import _native
from oversquash_ext.ops import _attend_kernels

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=400
)
hypothesis.settings.register_profile(
    "short", hypothesis.settings.get_profile("seeded"), max_examples=6
)
# A variable, so that it reaches the runs under the sanitizers too.
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

GPU = ["cuda"] if torch.cuda.is_available() and _native.has_kernels(torch.device("cuda")) else []
ON_STAND_IN = "stand_in" in sys.modules


def pytest_itemcollected(item):
    if "backend" in item.fixturenames:
        item.add_marker(pytest.mark.kernel)
    chosen = getattr(getattr(item, "callspec", None), "params", {})
    if "cuda" in (chosen.get("device"), chosen.get("backend")):
        item.add_marker(pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    """Long tests start first, so that parallel workers end together."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    """Keeps the collector from walking torch's modules, which would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if not GPU or marker.kwargs.get("on_stand_in", ON_STAND_IN) != ON_STAND_IN:
            kind = {None: "a GPU", False: "a real GPU", True: "the stand-in device"}
            pytest.skip(f"needs {kind[marker.kwargs.get('on_stand_in')]} and a build with CUDA")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVERSQUASH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder on loopback, from which all downloads come, into an empty cache."""
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("OVERSQUASH_TU_URL", "OVERSQUASH_QM9_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield folder
        server.shutdown()


@pytest.fixture(params=["cpu", *GPU])
def device(request):
    """Each real device."""
    return torch.device(request.param)


BACKENDS = [*_native.binary.build_info()["instruction_sets"], *GPU]
# A random order differs in each block and at each barrier, so it meets what the other two would.
if "random" in BACKENDS and os.environ.get("HYPOTHESIS_PROFILE") != "long":
    BACKENDS = ["random"]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The device for each build of the kernels: instruction sets, a GPU, or simulator orders."""
    if request.param == "cuda":
        yield torch.device("cuda")
        return
    before = _native.binary.instruction_set()
    _native.binary.set_instruction_set(request.param)
    yield torch.device("cpu")
    _native.binary.set_instruction_set(before)


@pytest.fixture
def gat_method(monkeypatch):
    """Chooses "sort" or "tiles" for GAT over all pairs, whatever the graphs' sizes."""

    def choose(method):
        degree = {"sort": 0, "tiles": 2**31}[method]
        monkeypatch.setattr(_attend_kernels, "SORT_FROM", {"cpu": degree, "cuda": degree})

    return choose


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def compile_whole():
    """torch.compile with no graph break allowed. Inductor's own tests pass `backend="inductor"`."""
    torch.compiler.reset()

    def compile(target, backend="aot_eager"):
        if backend == "inductor" and ON_STAND_IN:
            pytest.skip("Inductor cannot compile for the stand-in device")
        # The CPU's run has a trace for fixed sizes and then one for any. Here the second will do.
        return torch.compile(target, fullgraph=True, backend=backend, dynamic=ON_STAND_IN or None)

    return compile


@pytest.fixture
def always_lazy(monkeypatch):
    """Has `accelerate` lower a layer's code on graphs of any size."""
    from oversquash_ext._convert import on_edges

    monkeypatch.setattr(on_edges, "LEAST_VALUES", {"cpu": 0, "other": 0})


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
