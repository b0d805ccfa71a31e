"""The graphs that benchmarks run on: real ones under OVERSQUASH_DATA, or generated look-alikes."""

import gzip
import itertools
import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

DATA = Path(os.environ["OVERSQUASH_DATA"]) if os.environ.get("OVERSQUASH_DATA") else None
HEADS = 4
EDGE_WIDTH = 16
SPARSE = ["molecules", "peptides", "citations", "hubs"]
# Small enough that a peer can build every pair.
ALL_PAIRS = ["molecules", "peptides-32", "cora"]
ALWAYS_GENERATED = ["hubs", "large hubs", "mesh", "large mesh", "large graphs"]
# What the running benchmark has loaded, for its record.
USED = {}


@dataclass(frozen=True)
class Workload:
    edge_index: torch.Tensor
    batch: torch.Tensor
    width: int

    @property
    def nodes(self):
        return len(self.batch)

    @property
    def csr_size(self):
        return self.nodes + self.edge_index.size(1)

    @property
    def pairs(self):
        return int(self.batch.bincount().square().sum())

    def features(self, *shape):
        return torch.randn(shape or (self.nodes, self.width), device=self.batch.device)

    def csr_arrays(self, transposed=False):
        """The int32 offsets and columns of the rows by target, or by source."""
        column, row = self.edge_index.flip(0) if transposed else self.edge_index
        ends = row.bincount(minlength=self.nodes).cumsum(0)
        return torch.nn.functional.pad(ends, (1, 0)).int(), column[row.argsort(stable=True)].int()

    def complete_edges(self):
        nodes = torch.arange(self.nodes, device=self.batch.device)
        graphs = nodes.split(self.batch.bincount().tolist())
        return torch.cat([torch.cartesian_prod(own, own) for own in graphs]).T.contiguous()


def load(name, device, width=None):
    workload = _on_cpu(name)
    edge_index, batch, width = workload.edge_index, workload.batch, width or workload.width
    USED[name] = {
        "data": "real" if DATA and name not in ALWAYS_GENERATED else "generated",
        "graphs": int(batch[-1]) + 1,
        "nodes": workload.nodes,
        "edges": edge_index.size(1),
        "width": width,
    }
    return Workload(edge_index.to(device), batch.to(device), width)


def real(name):
    """The path of a file or folder of real data."""
    path = DATA / name
    files = filter(Path.is_file, [path, *path.rglob("*")])
    USED[name] = {"data": "real", "bytes": sum(file.stat().st_size for file in files)}
    return path


@cache
def _on_cpu(name):
    random = np.random.default_rng(0)
    if name == "molecules":
        graphs = _read_graphs("qm9/valid.jsonl.gz", 1660, "node_features")
        return _pack(graphs or _chains(random, 1660, 30_169, 31_239, spread=0.16), 128)
    if name in ("molecules-32", "molecules-128"):
        count = int(name.partition("-")[2])
        graphs = _read_graphs("qm9/valid.jsonl.gz", count, "node_features")
        sizes = count, 580 * count // 32, 600 * count // 32
        return _pack(graphs or _chains(random, *sizes, spread=0.16), 128)
    if name == "peptides":
        graphs = _read_graphs("peptides-func/graphs.jsonl.gz", 128, "atoms")
        return _pack(graphs or _chains(random, 128, 20_025, 20_389, spread=0.5), 128)
    if name == "peptides-32":
        graphs = _read_graphs("peptides-func/graphs.jsonl.gz", 32, "atoms")
        return _pack(graphs or _chains(random, 32, 5_200, 5_300, spread=0.5), 64)
    if name == "citations":
        return _pack([_citations(random, "pubmed", 19_717, 44_324)], 64)
    if name == "cora":
        return _pack([_citations(random, "cora", 2_708, 5_278)], 32)
    if name in ("mesh", "large mesh"):
        nodes = 6000 if name == "mesh" else 500_000
        targets = random.permutation(np.arange(nodes).repeat(16))
        sources = (targets + random.integers(1, 201, len(targets))) % nodes
        edge_index = torch.from_numpy(np.stack([sources, targets]))
        return Workload(edge_index, torch.zeros(nodes, dtype=torch.int64), 64)
    if name == "large graphs":
        return _pack(_chains(random, 16, 65_536, 66_000, spread=0.3), 512)
    nodes, edges = {"hubs": (100_000, 1_500_000), "large hubs": (1_000_000, 8_000_000)}[name]
    targets = random.permutation(nodes)[(nodes * random.random(edges) ** 3).astype(np.int64)]
    edge_index = torch.from_numpy(np.stack([random.integers(nodes, size=edges), targets]))
    return Workload(edge_index, torch.zeros(nodes, dtype=torch.int64), 64)


def _pack(graphs, width):
    """From (node count, undirected pairs) for each graph. Edges are sorted by source, as in PyG."""
    sizes = torch.tensor([size for size, _ in graphs])
    starts = (sizes.cumsum(0) - sizes).tolist()
    pairs = np.concatenate([own + start for (_, own), start in zip(graphs, starts, strict=True)])
    both_ways = np.concatenate([pairs, pairs[:, ::-1]]).T
    edge_index = torch.from_numpy(both_ways[:, np.lexsort(both_ways[::-1])]).contiguous()
    return Workload(edge_index, torch.repeat_interleave(sizes), width)


def _read_graphs(path, count, node_key):
    if DATA is None:
        return None
    with gzip.open(DATA / path, "rt") as lines:
        records = [json.loads(line) for line in itertools.islice(lines, count)]
    return [(len(record[node_key]), np.array(record["graph"])[:, ::2]) for record in records]


def _chains(random, graphs, nodes, bonds, spread):
    """Branched chains with a few rings."""
    weights = random.normal(1, spread, graphs).clip(0.2)
    sizes = np.diff(np.round(np.cumsum([0, *weights]) / weights.sum() * nodes)).astype(np.int64)
    rings = random.multinomial(bonds - (nodes - graphs), sizes / nodes)
    result = []
    for size, ring_count in zip(sizes, rings, strict=True):
        atoms = np.concatenate([np.arange(1, size), random.integers(1, size, ring_count)])
        partners = (atoms - random.integers(1, 6, len(atoms))).clip(0)
        result.append((size, np.stack([partners, atoms], 1)))
    return result


def _citations(random, name, nodes, links):
    if DATA is not None:
        return nodes, np.loadtxt(DATA / "planetoid" / f"{name}_edges.txt", dtype=np.int64)
    return nodes, random.permutation(nodes)[
        (nodes * random.random((links, 2)) ** 1.7).astype(np.int64)
    ]
