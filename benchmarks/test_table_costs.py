"""The time of a training step with the `paper` presets, from which the docs estimate each table."""

import random
import time

import pytest
import torch

from oversquash_ext._common.measure import median_seconds, peak_bytes
from oversquash_ext._data.qm9.files import read_molecules
from oversquash_ext._data.varmisuse.store import Store, prepare
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments.qm9 import _config as qm9
from oversquash_ext.experiments.qm9._task import QM9Task
from oversquash_ext.experiments.varmisuse import _config as varmisuse
from oversquash_ext.experiments.varmisuse._task import VarMisuseTask
from oversquash_ext.training._stepper import Stepper

import workloads
from relational_support import toy_programs, write_records

NODES, PROGRAMS = 3000, 10


def first_step(task, device):
    stepper, batches = Stepper(task, device), task.steps(0, torch.Generator())[0]
    return lambda: stepper.step(batches), len(batches[0])


@pytest.mark.skipif(not workloads.DATA, reason="needs the real molecules' types of bond")
@pytest.mark.parametrize("model", NAMES)
def test_an_epoch_of_qm9(note, device, model):
    splits, minutes = {"train": read_molecules(workloads.DATA / "qm9/valid.jsonl.gz")}, []
    for variant in ("base", "fa"):
        config, on = qm9.preset("paper", model, variant, ("U0",)), torch.device(device)
        step, molecules = first_step(QM9Task(config, splits, on), on)
        minutes.append(f"{variant} {median_seconds(step, on) * 110_462 / molecules / 60:.1f}")
    note(f"QM9, {NAMES[model]}, minutes for 110,462 molecules: {', '.join(minutes)}.")


def large_program(seed):
    """A random tree whose second half is the tokens, with about as many edges as a real graph."""
    chance, (program,) = random.Random(seed), toy_programs(1)
    tokens = range(NODES // 2, NODES)
    edges = {
        "Child": [[chance.randrange(node // 2 + 1), node] for node in range(1, NODES)],
        "NextToken": [[node - 1, node] for node in tokens],
        "LastUse": [[node, chance.choice(tokens)] for node in tokens[::3]],
        "LastWrite": [[node, chance.choice(tokens)] for node in tokens[::3]],
    }
    labels = {str(node): f"name{chance.randrange(100)}" for node in range(NODES)}
    return program | {"ContextGraph": {"Edges": edges, "NodeLabels": labels}}


@pytest.mark.parametrize("model", NAMES)
def test_a_step_of_varmisuse(note, device, model, tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path))
    path = write_records(tmp_path / "large.jsonl", list(map(large_program, range(PROGRAMS))))
    splits, costs, on = {"train": Store([path])}, [], torch.device(device)
    for fa in ("none", "star", "all"):
        config = varmisuse.preset("paper", model, fa=fa)
        step, graphs = first_step(VarMisuseTask(config, splits, on), on)
        seconds, peak = median_seconds(step, on), peak_bytes(step, on)
        costs.append(f"{fa} {1e3 * seconds / graphs:.0f} ms and {peak / graphs / 1e6:.0f} MB")
    note(f"VarMisuse, {NAMES[model]}, for each graph of {NODES:,} nodes: {'; '.join(costs)}.")


def test_preparing_varmisuse(note, tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path))
    count = 10 * PROGRAMS
    path = write_records(tmp_path / "large.jsonl.gz", list(map(large_program, range(count))))
    start = time.perf_counter()
    size = prepare(path).stat().st_size
    milliseconds = 1e3 * (time.perf_counter() - start) / count
    note(f"VarMisuse, preparing a graph: {milliseconds:.0f} ms and {size / count / 1e3:.0f} kB.")
