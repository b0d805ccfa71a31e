"""The gradient of a step in mixed precision, against float32's and plain PyTorch's own error."""

from unittest import mock

import pytest
import torch

from oversquash_ext import _native
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.training._stepper import Stepper

from relational_support import write_molecules, write_programs
from run_support import succeed, toy_tables, write_tables

TREE = "tree --dim 8 --depth 2 --fa --type"
RELATIONAL = "--layers 2 --dropout 0 --fa --model"
BOTH = [f"tu --fa --model {model}" for model in ("gin --layers 1", "sage", "dgcnn", "diffpool")]
BOTH += [f"{TREE} {kind}" for kind in ("gcn", "gat", "ggnn", "gin --batch-size 24 --accum-grad 2")]
BOTH += [f"varmisuse {RELATIONAL} rgat"]
CASES = [(line, precision) for line in BOTH for precision in ("bfloat16", "float16")]
CASES += [(f"qm9 --target all {RELATIONAL} {model}", "bfloat16") for model in NAMES]
# The scaler starts higher, and skips steps until the gradients no longer overflow.
SCALE = 64.0


class FirstStep(BaseException):
    pass


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_tables(tmp_path_factory.mktemp("data"), toy_tables())
    return write_programs(write_molecules(folder))


def first_step(*flags):
    """The stepper and the batches of a command's first step, which is not taken."""
    with (
        mock.patch.object(Stepper, "step", autospec=True, side_effect=FirstStep) as step,
        pytest.raises(FirstStep),
    ):
        succeed(*flags)
    stepper, batches = step.call_args.args
    for module in stepper.task.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    return stepper, batches


def by_hand(stepper, batches, dtype):
    task = stepper.task
    with torch.autocast(stepper.device.type, dtype, enabled=dtype is not None):
        total = sum(task.measure(task.model, batch)["loss"] for batch in batches)
    loss = total / sum(map(len, batches))
    return [grad / SCALE for grad in torch.autograd.grad(SCALE * loss, task.model.parameters())]


def by_the_stepper(stepper, batches):
    """The gradients as the update gets them."""
    task, grads = stepper.task, []
    task.prepare_update = lambda _: grads.extend(w.grad for w in task.model.parameters())
    stepper.scaler.load_state_dict(stepper.scaler.state_dict() | {"scale": SCALE})
    stepper.step(batches)
    return grads


@pytest.mark.filterwarnings("ignore:.*plain PyTorch")
@pytest.mark.parametrize(("line", "precision"), CASES)
def test_the_gradient_of_a_step(tmp_path, data, device, line, precision):
    flags = (*line.split(), "--preset", "smoke", "--precision", precision)
    flags += () if line.startswith("tree") else ("--data", data)
    dtype = getattr(torch, precision)
    stepper, batches = first_step(*flags, "--device", device, "--out", tmp_path)
    exact = by_hand(stepper, batches, None)
    with mock.patch.object(_native, "has_kernels", return_value=False):
        plain = by_hand(stepper, batches, dtype)
    ours = by_the_stepper(stepper, batches)

    sizes = torch.stack([grad.norm() for grad in exact])
    our_errors, plain_errors = (
        torch.stack([(one - other).norm() for one, other in zip(grads, exact, strict=True)])
        for grads in (ours, plain)
    )
    # The floor serves a tensor on which plain PyTorch happens to be exact.
    bounds = 3 * plain_errors + torch.finfo(dtype).eps * sizes.mean()
    assert (our_errors <= bounds).all()
    assert bounds.norm() < sizes.norm(), "a gradient of zero would pass"
    assert our_errors.norm() > 0.01 * plain_errors.norm(), "the step ran in float32"


def test_a_step_that_overflows_changes_no_weight_and_later_ones_learn(tmp_path):
    flags = (*TREE.split(), "gcn", "--preset", "smoke", "--precision", "float16")
    stepper, batches = first_step(*flags, "--out", tmp_path)
    weights = list(stepper.task.model.parameters())
    before = [weight.clone() for weight in weights]
    stepper.scaler.load_state_dict(stepper.scaler.state_dict() | {"scale": 2.0**40})
    stepper.step(batches)
    assert stepper.scaler.get_scale() == 2.0**39
    assert all(map(torch.equal, weights, before))
    stepper.scaler.update(SCALE)
    stepper.step(batches)
    assert not any(map(torch.equal, weights, before))
