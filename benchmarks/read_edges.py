"""Times the reading of a large edge table beside pandas.read_csv, and measures its memory.

Our reader also numbers the nodes. The edge_index then takes a sort, for the direction, and holds
each edge twice. Run `python benchmarks/read_edges.py`, with `--edges` for a quicker size.
"""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

from oversquash_ext._data.graph_file.formats import read_graph_file
from oversquash_ext._tools.diagnose.source import ReadOptions, read_source

# For each kind of table: how it names a node, its separator, and whether it has weights.
TABLES = {
    "numbers": ("", ",", False),
    "spaces": ("", " ", False),
    "weights": ("", ",", True),
    "names": ("node", ",", False),
}


def write_table(path, edges, prefix, separator, has_weights):
    random, nodes = np.random.default_rng(0), edges // 10
    source = random.integers(nodes, size=edges)
    # Each edge goes under half way round a ring, so none has its reverse.
    target = (source + random.integers(1, nodes // 2, size=edges)) % nodes
    names = np.array([f"{prefix}{node}" for node in range(nodes)], object)
    table = pd.DataFrame({"source": names[source], "target": names[target]}, dtype=object)
    if has_weights:
        table["weight"] = random.integers(1, 1000, size=edges) / 1000
    table.to_csv(path, sep=separator, index=False)


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compare(path, kind, edges, rounds):
    prefix, separator, has_weights = TABLES[kind]
    memory = []
    for count in (edges // 10, edges):
        write_table(path, count, prefix, separator, has_weights)
        memory.append(f"{peak_bytes(lambda: read_source(path)) / count:.0f} at {count:,}")
    calls = {
        "pandas": lambda: pd.read_csv(path, sep=separator),
        "our reader": lambda: read_graph_file(path, ReadOptions(), []),
        "with the edge_index": lambda: read_source(path),
    }
    if not prefix:
        calls["pandas, names as text"] = lambda: pd.read_csv(path, sep=separator, dtype=str)
    times = [list(map(seconds, calls.values())) for _ in range(rounds)]
    medians = list(map(statistics.median, zip(*times, strict=True)))
    shown = (
        f"{name} {own:.2f} s ({own / medians[0]:.2f}×)"
        for name, own in zip(calls, medians, strict=True)
    )
    return f"{kind}: {'; '.join(shown)}. Peak bytes for each edge: {', '.join(memory)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.tables:
            print(
                compare(Path(folder, "edges.csv"), kind, options.edges, options.rounds), flush=True
            )


if __name__ == "__main__":
    main()
