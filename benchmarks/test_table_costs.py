"""The time of a training step with the `paper` presets, from which the docs estimate each table."""

import itertools
import random
from functools import partial

import pytest
import torch

from oversquash_ext._common.measure import TURN_SECONDS, peak_bytes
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

NODES, PROGRAMS, TURNS = 3000, 10, 3


def first_steps(tasks):
    """For each task, a step on its first batch, and the graphs in that."""
    steps, graphs = {}, {}
    for name, task in tasks.items():
        batches = task.steps(0, torch.Generator())[0]
        steps[name] = partial(Stepper(task, task.device).step, batches)
        graphs[name] = len(batches[0])
    return steps, graphs


@pytest.mark.skipif(not workloads.DATA, reason="needs the real molecules' types of bond")
@pytest.mark.parametrize("model", NAMES)
def test_an_epoch_of_qm9(stopwatch, report, device, model):
    splits, on = (
        {"train": read_molecules(workloads.real("qm9/valid.jsonl.gz"))},
        torch.device(device),
    )
    configs = {variant: qm9.preset("paper", model, variant, ("U0",)) for variant in ("base", "fa")}
    steps, molecules = first_steps(
        {name: QM9Task(own, splits, on) for name, own in configs.items()}
    )
    for variant, seconds in stopwatch(steps, device, TURNS, TURN_SECONDS).items():
        minutes = seconds * 110_462 / molecules[variant] / 60
        report(f"QM9, {NAMES[model]}", variant, "minutes for 110,462 molecules", minutes)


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
def test_a_step_of_varmisuse(stopwatch, report, device, model, tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path))
    path = write_records(tmp_path / "large.jsonl", list(map(large_program, range(PROGRAMS))))
    splits, on = {"train": Store([path])}, torch.device(device)
    configs = {fa: varmisuse.preset("paper", model, fa=fa) for fa in ("none", "star", "all")}
    steps, graphs = first_steps({fa: VarMisuseTask(own, splits, on) for fa, own in configs.items()})
    for fa, seconds in stopwatch(steps, device, TURNS, TURN_SECONDS).items():
        work, workload = f"VarMisuse, {NAMES[model]}", f"{NODES:,} nodes, FA: {fa}"
        report(work, workload, "ms for each graph", 1e3 * seconds / graphs[fa])
        report(work, workload, "MB for each graph", peak_bytes(steps[fa], on) / graphs[fa] / 1e6)


def test_preparing_varmisuse(stopwatch, report, tmp_path, monkeypatch):
    count, caches, sizes = 10 * PROGRAMS, itertools.count(), []
    path = write_records(tmp_path / "large.jsonl.gz", list(map(large_program, range(count))))

    def into_an_empty_cache():
        monkeypatch.setenv("OVERSQUASH_CACHE", str(tmp_path / str(next(caches))))
        sizes.append(prepare(path).stat().st_size)

    seconds = stopwatch({"ours": into_an_empty_cache})["ours"]
    work, workload = "VarMisuse, preparing", f"{NODES:,} nodes"
    report(work, workload, "ms for each graph", 1e3 * seconds / count)
    report(work, workload, "kB for each graph", sizes[0] / count / 1e3)
