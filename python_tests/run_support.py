"""Runs the command, also under limits, and writes small TU data sets."""

import contextlib
import io
import itertools
import json
import pickle
import resource
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from oversquash_ext.cli import main
from oversquash_ext.training import _sweep
from oversquash_ext.training._formats import read_checkpoint
from oversquash_ext.training._stepper import Stepper


def command(*arguments):
    """The exit status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def succeed(*arguments):
    status, out, err = command(*arguments, "--json")
    assert status == 0, err + out
    return json.loads(out)


def refuse(*arguments):
    status, out, err = command(*arguments)
    assert (status, out) == (2, ""), err
    return err


class _PicklingExecutor(ThreadPoolExecutor):
    def __init__(self, *_):
        super().__init__(1)  # Threads would share torch's random state.

    def submit(self, *call):
        return super().submit(*pickle.loads(pickle.dumps(call)))


def without_worker_processes():
    """A sweep's runs are pickled as for a worker, but spare one the seconds of importing torch."""
    return mock.patch.object(_sweep, "executor_for", _PicklingExecutor)


def timeless(record):
    return {key: value for key, value in record.items() if key not in ("seconds", "folder")}


def read_metrics(path):
    header, *rows = map(json.loads, path.read_bytes().splitlines())
    assert header == {"format": "oversquash-metrics", "version": 1}
    return rows


def log_of(folder):
    return list(map(timeless, read_metrics(folder / "metrics.jsonl")))


def weights_of(folder):
    return read_checkpoint(folder / "checkpoint.pt")["model"]


def assert_same_state(state, other, place="state"):
    """Bit for bit, through dicts and lists of tensors and plain values, but for the clock."""
    if isinstance(state, dict):
        assert timeless(state).keys() == timeless(other).keys(), place
        for key in timeless(state):
            assert_same_state(state[key], other[key], f"{place}[{key!r}]")
    elif isinstance(state, list | tuple):
        assert_same_state(dict(enumerate(state)), dict(enumerate(other)), place)
    else:
        assert torch.equal(state, other) if torch.is_tensor(state) else state == other, place


def assert_same_training(folder, other):
    """The log, the weights, the best epoch's, and the optimiser, scheduler and loss scaler."""
    assert log_of(folder) == log_of(other)
    first, second = (read_checkpoint(one / "checkpoint.pt") for one in (folder, other))
    assert first["optimizer"]["state"], "no step changed the weights"
    assert_same_state(first | {"progress": None}, second | {"progress": None})


@contextlib.contextmanager
def resuming_from(folder):
    """Checks that the block's first step starts from the checkpoint now in `folder`, and learns."""
    stored, step, calls = torch.load(folder / "checkpoint.pt"), Stepper.step, itertools.count()

    def checked_step(stepper, batches):
        if next(calls) == 0:
            task = stepper.task
            assert_same_state(task.memory, stored["memory"], "memory")
            assert_same_state(task.model.state_dict(), stored["model"], "model")
            assert_same_state(stepper.scaler.state_dict(), stored["scaler"], "scaler")
            # A later torch may add options to the groups, so the state and the rate must do.
            assert_same_state(task.optimizer.state_dict()["state"], stored["optimizer"]["state"])
            (group,) = stored["optimizer"]["param_groups"]
            assert task.optimizer.param_groups[0]["lr"] == group["lr"]
            for key, value in stored.get("scheduler", {}).items():
                assert task.scheduler.state_dict().get(key, value) == value, key
        return step(stepper, batches)

    logged = log_of(folder)
    with mock.patch.object(Stepper, "step", checked_step):
        yield
    assert log_of(folder)[: len(logged)] == logged
    assert not all(map(torch.equal, weights_of(folder).values(), stored["model"].values()))


def toy_tables(graphs=30, attributes=False):
    """Rings (class 1) and paths (class -1) of 3 to 8 nodes. Only the edges tell them apart."""
    generator = torch.Generator().manual_seed(0)
    tables = {"A": [], "graph_indicator": [], "graph_labels": []}
    for graph in range(graphs):
        first, size, is_ring = len(tables["graph_indicator"]) + 1, 3 + graph // 2 % 6, graph % 2
        for node in range(size - 1 + is_ring):
            edge = [first + node, first + (node + 1) % size]
            tables["A"] += [edge, edge[::-1]]
        tables["graph_indicator"] += [[graph + 1]] * size
        tables["graph_labels"].append([1 if is_ring else -1])
    nodes = len(tables["graph_indicator"])
    tables["node_labels"] = torch.randint(3, (nodes, 1), generator=generator).tolist()
    if attributes:
        tables["node_attributes"] = torch.randn(nodes, 1, generator=generator).tolist()
    return tables


def write_tables(folder, tables, name="TOY", separator=", ", end="\n"):
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in tables.items():
        text = "".join(separator.join(map(str, row)) + end for row in rows)
        (folder / f"{name}_{part}.txt").write_bytes(text.encode())
    return folder


@contextlib.contextmanager
def disk_with_room_for(file_bytes):
    """The kernel cuts a longer write short and fails the next, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, before[1]))
    try:
        # An import would leave its bytecode cut short.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def allocating_less_than(limit):
    """Python's objects and NumPy's arrays count."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
