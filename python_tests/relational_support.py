"""Writes small QM9 and VarMisuse data sets."""

import gzip
import json
import random


def write_records(path, records, as_list=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(records) if as_list else "".join(f"{json.dumps(r)}\n" for r in records)
    content = text.encode()
    path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)
    return path


def toy_molecules(count, seed=0):
    """Trees of 1 to 7 atoms. Each target is the sum of one feature."""
    chance, molecules = random.Random(seed), []
    for number in range(count):
        atoms = range(1 + number % 7)
        features = [[round(chance.uniform(-1, 1), 3) for _ in range(15)] for _ in atoms]
        bonds = [[int(chance.random() * v), 1 + int(chance.random() * 4), v] for v in atoms[1:]]
        targets = [[round(sum(row[k] for row in features) / 2, 4)] for k in range(13)]
        molecules.append({"graph": bonds, "node_features": features, "targets": targets})
    return molecules


def write_molecules(folder, train=60, suffix=".jsonl.gz"):
    for seed, (split, count) in enumerate({"train": train, "valid": 14, "test": 21}.items()):
        write_records(folder / f"{split}{suffix}", toy_molecules(count, seed))
    return folder


def toy_programs(count, seed=0):
    """2 to 7 candidates. The correct one's last use is next to the slot."""
    chance, programs = random.Random(seed), []
    for number in range(count):
        names = ["x", "itemCount", "y2", "max_len", "Value", "k", "n"][: 2 + number % 6]
        size, right = len(names), int(chance.random() * len(names))
        edges = {
            "Child": [[1, 0], *([1, 2 + i] for i in range(size))],
            "NextToken": [[2 + right, 0]],
            "LastUse": [[2 + size + i, 2 + i] for i in range(size)],
            "GuardedByNegation": [[2 + size, 1], [1, 0]],
        }
        labels = dict(enumerate(["<SLOT>", "IfStatement", *names, *names, "return"]))
        candidates = [
            {"SymbolDummyNode": 2 + size + i, "SymbolName": name, "IsCorrect": i == right}
            for i, name in enumerate(names)
        ]
        graph = {"Edges": edges, "NodeLabels": {str(node): text for node, text in labels.items()}}
        programs.append({"ContextGraph": graph, "SlotDummyNode": 0, "SymbolCandidates": candidates})
    return programs


def write_programs(folder, suffix=".jsonl.gz"):
    counts = {"train": 48, "valid": 12, "test": 18, "testonly": 24}
    for seed, (split, count) in enumerate(counts.items()):
        write_records(folder / f"graphs-{split}" / f"chunk{suffix}", toy_programs(count, seed))
    return folder
