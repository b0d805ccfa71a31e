"""R-GCN's training step on QM9 in bfloat16, beside float32."""

from functools import partial

import pytest
import torch

from oversquash_ext._data.qm9.files import read_molecules
from oversquash_ext.experiments.qm9._config import preset
from oversquash_ext.experiments.qm9._task import QM9Task
from oversquash_ext.training._stepper import Stepper

import workloads


@pytest.mark.skipif(not workloads.DATA, reason="it needs the real molecules")
@pytest.mark.parametrize(("width", "batch_nodes"), [(64, 2500), (128, 2500), (128, 30_000)])
def test_a_step_in_bfloat16(race, device, width, batch_nodes):
    molecules = read_molecules(workloads.real("qm9/valid.jsonl.gz")).select(torch.arange(2000))

    def step_in(precision):
        sizes = {"width": width, "batch_nodes": batch_nodes, "divide_by_size": True}
        config = preset("paper", "rgcn", "base", ("U0",), precision=precision, **sizes)
        task = QM9Task(config, {"train": molecules}, torch.device(device))
        return partial(Stepper(task, task.device).step, task.steps(0, torch.Generator())[0])

    workload, peers = f"width {width}, {batch_nodes:,} nodes", {"float32": step_in("float32")}
    race("QM9, step in bfloat16", workload, step_in("bfloat16"), peers, same_result=False)
