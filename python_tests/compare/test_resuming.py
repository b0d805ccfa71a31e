"""A comparison resumes, in this process or in a worker, and never as another."""

import sys
import types
from unittest import mock

import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch_geometric.nn import SAGEConv

import oversquash_ext as ox
from oversquash_ext._common.errors import UserError
from oversquash_ext._tools.compare import run
from oversquash_ext._tools.compare.fingerprint import fingerprint
from oversquash_ext.training import _executors, _sweep
from oversquash_ext.training._stepper import Stepper

from compare_support import Net, compared, paths, runs_of
from run_support import contents, without_worker_processes

NOTEBOOK = """
import torch
from torch_geometric.nn import MessagePassing, global_add_pool

SCALE = 2

def scaled(x):
    return SCALE * x

class Conv(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return scaled(x_j).tanh()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.conv, self.drop = torch.nn.Embedding(8, 2), Conv(), torch.nn.Dropout(0.1)

    @torch.enable_grad()
    def forward(self, batch):
        h = self.conv(self.drop(self.atoms(batch.x)), batch.edge_index)
        return global_add_pool(h, batch.batch)
"""


@pytest.fixture
def notebook(monkeypatch):
    """Runs code in a module that no other process can import."""

    def run(code=NOTEBOOK):
        module = types.ModuleType("cells")
        module.__file__ = "cells.py"
        monkeypatch.setitem(sys.modules, "cells", module)
        exec(code, vars(module))
        return module

    return run


def test_an_interrupted_comparison_trains_only_what_is_left(tmp_path):
    options = {"variants": ["virtual-node"], "seeds": 2, "epochs": 2}
    options["scheduler"] = lambda optimizer: StepLR(optimizer, 1)
    step, steps = Stepper.step, []

    def counted(stepper, batches):
        steps.append(batches)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return step(stepper, batches)

    with mock.patch.object(Stepper, "step", counted):
        with pytest.raises(KeyboardInterrupt):
            compared(**options, out=tmp_path)
        resumed, again = (compared(**options, out=tmp_path) for _ in range(2))
    assert len(steps) == 8 + 1
    assert resumed.to_dict() == again.to_dict()
    assert runs_of(resumed) == runs_of(compared(**options))


def test_what_the_functions_log_does_not_make_another_run(tmp_path):
    log = []

    class Logging(Net):
        def forward(self, batch):
            log.append("forward")
            return super().forward(batch)

    def metric(out, y):
        log.append("metric")
        if log.count("metric") == 2:
            raise KeyboardInterrupt
        return out.sum()

    options = {"make_model": Logging, "metric": metric, "epochs": 3, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        compared(**options)
    assert compared(**options).to_dict() == compared(**options).to_dict()
    log.append("by hand")
    with pytest.raises(ValueError, match="a different run"):
        compared(**options)


def test_a_folder_serves_no_other_comparison(tmp_path):
    def metric_of(power):
        return lambda out, y: out.abs().pow(power).mean()

    options = {"metric": metric_of(1), "variants": [ox.Variant("v")], "out": tmp_path}
    compared(**options)
    before, edited = contents(tmp_path), paths()
    edited[7].edge_attr[0] = 0
    for word, change in [
        ("model", {"make_model": lambda: Net(layers=1)}),
        ("metric", {"metric": metric_of(2)}),
        ("metric", {"higher_is_better": False}),
        ("loss", {"loss": torch.nn.CrossEntropyLoss(label_smoothing=0.1)}),
        ("data", {"graphs": edited}),
        ("splits", {"splits": (range(10), range(10, 15), range(15, 20))}),
        ("optimizer", {"optimizer": torch.optim.AdamW}),
        ("own_variants", {"variants": [ox.Variant("v", change_model=ox.accelerate)]}),
    ]:
        with pytest.raises(ValueError, match=f"a different run .*{word} differs"):
            compared(**options | change)
    assert contents(tmp_path) == before


def test_a_fingerprint_follows_code_and_not_its_layout(notebook):
    def of(code):
        torch.manual_seed(0)
        return fingerprint(notebook(code).Model())

    first = of(NOTEBOOK)
    assert of(f"# A comment.\n\nunused = 1\n{NOTEBOOK}") == first
    edits = [("= 2", "= 3"), ("SCALE *", "SCALE +"), ("tanh", "relu"), ("0.1", "0.2")]
    edits += [("Conv(),", "Conv('max'),"), ("self.drop(self", "(self")]
    assert len({first, *(of(NOTEBOOK.replace(*edit)) for edit in edits)}) == len(edits) + 1


def test_a_fingerprint_ignores_weights_that_are_not_yet_set():
    first, second = SAGEConv(-1, 4), SAGEConv(-1, 4)
    first.lin_l.bias.data.fill_(1)
    assert fingerprint(first) == fingerprint(second) != fingerprint(SAGEConv(-1, 5))


def test_a_worker_trains_lambdas_and_notebook_classes_alike(notebook, monkeypatch, set_threads):
    cells = notebook()
    monkeypatch.setattr(_sweep, "executor_for", lambda *_: _executors.LocalProcesses(1))
    set_threads(1)
    options = {"variants": ["fa"], "metric": lambda out, y: out.sum().item()}
    expected = runs_of(compared(lambda: cells.Model(), **options))
    with mock.patch.object(Stepper, "step", side_effect=AssertionError):
        assert runs_of(compared(lambda: cells.Model(), **options, workers=2)) == expected


@without_worker_processes()
def test_a_training_that_fails_in_a_worker_is_named_and_the_others_finish(tmp_path):
    def fail_first(*arguments):
        if arguments[2:4] == ("fa", 0):
            raise UserError("its worker died")
        return train(*arguments)

    train = run._train
    with (
        mock.patch.object(run, "_train", fail_first),
        pytest.raises(ValueError, match=r"seed 0, .*: its worker died"),
    ):
        compared(variants=["fa"], seeds=2, workers=2, out=tmp_path)
    assert len(list(tmp_path.glob("seed-*/*/result.json"))) == 3
