"""Runs the command, also under limits, and writes small TU data sets."""

import contextlib
import io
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
    def __init__(self, workers, dask_address):
        super().__init__(workers)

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


def assert_same_training(folder, other):
    assert log_of(folder) == log_of(other)
    torch.testing.assert_close(weights_of(folder), weights_of(other), rtol=0, atol=0)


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
