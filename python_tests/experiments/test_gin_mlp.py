"""The fused kernel and the weighted BatchNorm, against torch's BatchNorm on repeated rows."""

import copy

import pytest
import torch
from torch.nn import BatchNorm1d

from oversquash_ext import _native
from oversquash_ext.experiments._gin_mlp import GinMlp


def plain(mlp, x):
    for lin, norm in ((mlp.lin1, mlp.norm1), (mlp.lin2, mlp.norm2)):
        x = BatchNorm1d.forward(norm, lin(x)).relu()
    return x


def figures(mlp, x, out):
    return [out, *torch.autograd.grad(out.sin().sum(), [x, *mlp.parameters()]), *mlp.buffers()]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-9), (torch.float32, 2e-3)])
@pytest.mark.parametrize(("rows", "width"), [(5, 1), (64, 16), (65, 7), (300, 37)])
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("is_weighted", [True, False])
@pytest.mark.usefixtures("backend")
def test_against_repeated_rows(is_weighted, is_fused, rows, width, dtype, error):
    ours = GinMlp(3, width).to(dtype)
    for norm in (ours.norm1, ours.norm2):
        norm.spans_ranks = not is_fused
        torch.nn.init.normal_(norm.weight)
        torch.nn.init.normal_(norm.bias)
    twin = copy.deepcopy(ours).double()
    counts = torch.randint(4, (rows,)) if is_weighted else torch.ones(rows, dtype=torch.int64)
    repeated = torch.repeat_interleave(counts)
    x = torch.randn(rows, 3, dtype=dtype, requires_grad=True)
    out = ours(x, counts.to(dtype) if is_weighted else None)[repeated]
    expected = figures(twin, x, plain(twin, x.double()[repeated]))
    torch.testing.assert_close(
        figures(ours, x, out), expected, rtol=error, atol=error, check_dtype=False
    )


@pytest.mark.usefixtures("backend")
def test_threads_do_not_change_the_kernels_result(set_threads):
    x, grad, results = torch.randn(9000, 20) + 1000, torch.randn(9000, 20), []
    for threads in (1, 2, 5):
        set_threads(threads)
        out, of_x, statistics = *torch.empty(2, 9000, 20), torch.empty(2, 20)
        ones, zeros, of_weight, of_bias = torch.ones(20), *torch.zeros(3, 20)
        running = torch.zeros(2, 20)
        _native.binary.norm_relu(out, statistics, x, None, zeros, ones, zeros, *running, 0.1, 0)
        _native.binary.norm_relu_backward(
            of_x, of_weight, of_bias, grad, out, statistics, x, None, ones
        )
        results.append([out, of_x, of_weight, of_bias])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    # A mean far from 0 must not swamp the variance.
    torch.testing.assert_close(statistics[1], x.double().var(0, correction=0).rsqrt().float())


def test_nan_is_not_lost_in_the_relu():
    assert GinMlp(1, 9)(torch.tensor([[1.0], [torch.nan]])).isnan().all()


def test_counts_of_the_wrong_length():
    with pytest.raises(ValueError, match="counts has the wrong length"):
        GinMlp(2, 2)(torch.randn(3, 2), torch.ones(2))
