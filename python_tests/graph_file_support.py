"""Reads a text as a graph file, and gives what was read by the nodes' names."""

from pathlib import Path

from oversquash_ext._tools.diagnose.source import ReadOptions, read_source


def read(folder: Path, content, name="edges.txt", **options):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_source(path, ReadOptions(**options))


def arcs(source):
    return {tuple(map(source.node_name, edge)) for edge in source.edge_index.T.tolist()}


def both_ways(edges):
    return {(str(u), str(v)) for edge in edges for u, v in (edge[:2], edge[1::-1])}
