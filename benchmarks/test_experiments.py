"""The experiments' training beside the same models in plain PyG, from the same weights."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.loader import DataLoader

from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext.experiments.tree import _fused
from oversquash_ext.experiments.tree._config import preset
from oversquash_ext.experiments.tree._task import TreeTask
from oversquash_ext.experiments.tu._config import TUConfig, preset_grid
from oversquash_ext.experiments.tu._task import TUTask
from oversquash_ext.training._stepper import Stepper

import racing
import workloads
from plain_tree import PlainTree
from plain_tu import PlainGIN, as_pyg_graphs
from processes import linux_only, peak_gigabytes
from racing import Target


def plain_step(optimizer, logits, labels):
    optimizer.zero_grad()
    loss = cross_entropy(logits, labels)
    loss.backward()
    optimizer.step()
    return loss.detach().cpu()


@pytest.mark.parametrize(("depth", "batch_size"), [(4, 1024), (8, 2048)])
def test_a_tree_step(race, device, depth, batch_size):
    """Ours plans its batch in every step. PyG gets it ready-made, with the edge weights."""
    task = TreeTask(preset("paper", "gcn", depth), torch.device(device))
    stepper, plain = Stepper(task, torch.device(device)), PlainTree(task.model)
    examples = task.data.train[torch.randperm(len(task.data.train))[:batch_size]]
    inputs, labels = plain.inputs(task.data.values, examples), task.data.labels(examples)
    optimizer = torch.optim.Adam(plain.parameters(), 1e-3, fused=True)
    race(
        "tree, GCN step",
        f"depth {depth}",
        lambda: torch.tensor(stepper.step([examples])["loss"] / batch_size),
        {"PyG": lambda: plain_step(optimizer, plain(*inputs), labels)},
        cpu=Target(named={"depth 4": 4, "depth 8": 250}),
    )


@pytest.mark.parametrize("depth", [4, 5, 6])
@pytest.mark.parametrize("type", ["gcn", "gat", "ggnn", "gin"])
def test_a_tree_step_beside_separate_ops(race, device, type, depth):
    """The peer shares states as we do, but runs each layer op by op, as other widths do."""
    if device != "cpu":
        pytest.skip("a GPU has the separate ops alone")
    tasks = [TreeTask(preset("paper", type, depth), torch.device(device)) for _ in range(2)]
    examples = tasks[0].data.train[torch.randperm(len(tasks[0].data.train))[:1024]]
    with mock.patch.object(_fused, "suits", return_value=False):
        tasks[1].model._fused = None
        tasks[1].plan(examples)

    def step_of(task):
        stepper = Stepper(task, torch.device(device))
        return lambda: torch.tensor(stepper.step([examples])["loss"] / len(examples))

    ours, theirs = map(step_of, tasks)
    workload = f"{type}, depth {depth}"
    race("tree, fused layers", workload, ours, {"separate ops": theirs}, cpu=Target(each=2))


@pytest.mark.parametrize("type", ["gcn", "gat", "ggnn", "gin"])
def test_a_tree_step_on_whole_permutations(race, device, type):
    """Both have 1,024 examples at depth 6. The peer's are drawn one by one, as in the paper."""

    def step_of(shuffle):
        config = preset("paper", type, 6, shuffle=shuffle, eval_every=1)
        task = TreeTask(config, torch.device(device))
        stepper, batches = Stepper(task, torch.device(device)), task.steps(0, torch.Generator())[0]
        return lambda: stepper.step(batches)

    ours, peers = step_of("permutations"), {"single examples": step_of("examples")}
    race("tree, whole permutations", type, ours, peers, cpu=Target(each=2), same_result=False)


@linux_only
@pytest.mark.parametrize("type", ["gcn", "gat", "ggnn", "gin"])
def test_the_memory_of_a_run_at_depth_eight(stopwatch, report, tmp_path, type):
    flags = f"tree --type {type} --depth 8 --minutes 0.1 --quiet --out".split()
    peaks = []
    stopwatch({"ours": lambda: peaks.append(peak_gigabytes(*flags, tmp_path / str(len(peaks))))})
    report("tree, the whole process", f"{type}, depth 8", "peak GB", max(peaks), at_most=2)


@pytest.mark.skipif(not workloads.DATA, reason="the gain depends on the real molecules")
@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("batch_size", [32, 128])
def test_a_gin_epoch_on_nci1(race, device, batch_size, width):
    data = read_dataset(workloads.real("NCI1"), seed=0)
    every = as_pyg_graphs(data.graphs)
    data = replace(data, graphs=data.graphs.to(torch.device(device)))
    grid = preset_grid("quick", "gin", False, batch_size=batch_size, width=width, pooling="sum")
    config = TUConfig("gin", False, grid, (0,), 1, "float32", 0)
    task = TUTask(config, grid[0], data, 0, "final-0", tests=False)
    stepper, plain = Stepper(task, torch.device(device)), PlainGIN(task.model)
    graphs = [every[number] for number in task.fold.train]
    optimizer = torch.optim.Adam(plain.parameters(), grid[0].learning_rate, fused=True)
    # Whole epochs drift apart by rounding, so compare one batch.
    first = next(iter(DataLoader(graphs, batch_size))).to(device)
    racing.assert_agree(task.model(task.graphs.batch(task.fold.train[:batch_size])), plain(first))

    def ours():
        for batches in task.steps(0, torch.default_generator):
            stepper.step(batches)

    def theirs():
        for batch in DataLoader(graphs, batch_size, shuffle=True):
            plain_step(optimizer, plain(batch.to(device)), batch.y)

    workload = f"batch {batch_size}, width {width}"
    race("NCI1, GIN epoch", workload, ours, {"PyG": theirs}, cpu=Target(each=2), same_result=False)
