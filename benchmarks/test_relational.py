"""A training step on QM9, beside the same network with a gather and a scatter for each edge."""

import copy

import pytest
import torch

from oversquash_ext._data.qm9.files import read_molecules
from oversquash_ext.experiments._relational.optimizers import RMSProp, clip_each_tensor
from oversquash_ext.experiments.qm9._config import preset
from oversquash_ext.experiments.qm9._task import QM9Task
from oversquash_ext.training._stepper import Stepper

import racing
import workloads
from plain_relational import by_type, plain_qm9
from racing import Target


@pytest.mark.skipif(not workloads.DATA, reason="needs the real molecules' types of bond")
@pytest.mark.parametrize("model", ["rgcn", "film"])
def test_a_qm9_step_with_fa(race, device, model):
    """Ours builds and indexes its batch in every step. The peer gets its edges ready-made."""
    config, examples = preset("paper", model, "fa", ("U0",)), torch.arange(1660)
    molecules = read_molecules(workloads.real("qm9/valid.jsonl.gz")).select(examples)
    task = QM9Task(config, {"train": molecules}, torch.device(device))
    stepper, plain = Stepper(task, torch.device(device)), copy.deepcopy(task.model)
    optimizer = RMSProp(plain.parameters(), config.learning_rate)
    batch, workload = task.splits["train"].as_batch(), workloads.load("molecules", device)
    graphs = [by_type(batch.edges.edge_index, batch.edges.edge_type, 5)] * (config.layers - 1)
    graphs.append([workload.complete_edges()])

    def predict():
        return plain_qm9(plain, batch.x, graphs, workload.batch, divides=True)

    def ours():
        stepper.step([examples])

    def theirs():
        optimizer.zero_grad()
        (0.5 * (predict() - batch.targets).square().mean()).backward()
        clip_each_tensor(plain)
        optimizer.step()

    with torch.no_grad():
        task.model.eval(), plain.eval()
        racing.assert_agree(task.model(batch), predict())
        task.model.train(), plain.train()
    peers, target = {"per edge": theirs}, Target(each=2, memory=0.5)
    race(task.label, "molecules", ours, peers, cpu=target, same_result=False, weigh=True)
