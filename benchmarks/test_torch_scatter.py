"""Against torch_scatter itself if it can be imported, and else against plain torch."""

import importlib.util
from functools import partial

import pytest
import torch

import oversquash_ext as ox

import workloads
from racing import Target, forward_and_backward

PEER = (
    importlib.import_module("torch_scatter") if importlib.util.find_spec("torch_scatter") else None
)
TARGETS = {
    **{f"scatter_{kind}": 2 for kind in ("sum", "mean")},
    **{
        f"scatter_{kind}": 3
        for kind in ("min", "max", "softmax", "log_softmax", "logsumexp", "std")
    },
    "scatter_mul": None,
    **{
        f"{name}_{family}": 1.2
        for family in ("coo", "csr")
        for name in ("segment_sum", "segment_mean", "segment_min", "segment_max", "gather")
    },
}


def in_plain_torch(kind, index, size, src):
    if kind == "gather":
        return src.index_select(0, index)
    shape, spread = (size, src.size(1)), index.unsqueeze(1).expand_as(src)

    def total(rows):
        return rows.new_zeros(shape).scatter_add_(0, spread, rows)

    if kind == "sum":
        return total(src)
    if kind == "mul":
        return src.new_ones(shape).scatter_reduce_(0, spread, src, "prod")
    if kind in ("min", "max"):
        return src.new_zeros(shape).scatter_reduce_(0, spread, src, f"a{kind}", include_self=False)
    if kind in ("mean", "std"):
        counts = index.bincount(minlength=size).clamp(min=1).unsqueeze(1)
        mean = total(src) / counts
        if kind == "mean":
            return mean
        return (total((src - mean.gather(0, spread)).square()) / (counts - 1).clamp(min=1)).sqrt()
    top = in_plain_torch("max", index, size, src.detach())
    centred = src - top.gather(0, spread)
    sums = total(terms := centred.exp())
    if kind == "softmax":
        return terms / sums.gather(0, spread)
    logs = sums.clamp(min=1).log()
    return logs + top if kind == "logsumexp" else centred - logs.gather(0, spread)


def caller(package, name, index, size):
    function = getattr(package, name)
    if name.startswith("scatter"):
        call = partial(function, index=index, dim=0, dim_size=size)
    elif name.endswith("csr"):
        indptr = torch.searchsorted(index, torch.arange(size + 1, device=index.device))
        call = partial(function, indptr=indptr)
    else:
        call = partial(function, index=index, **({} if "gather" in name else {"dim_size": size}))
    return (lambda src: call(src)[0]) if "_min" in name or "_max" in name else call


@pytest.mark.parametrize("workload", ["molecules", "peptides", "mesh", "100 rows"])
@pytest.mark.parametrize("name", TARGETS)
def test_forward_and_backward(race, device, name, workload):
    if is_small := workload == "100 rows":
        index, size, width = torch.randint(25, (100,), device=device), 25, 64
    else:
        data = workloads.load(workload, device)
        index, size, width = data.edge_index[1], data.nodes, data.width
    index = index if name.startswith("scatter") else index.sort().values
    src = torch.randn(size if "gather" in name else len(index), width, device=device)
    if PEER is None:
        kind = name.removeprefix("scatter_").removeprefix("segment_")
        kind = kind.removesuffix("_coo").removesuffix("_csr")
        peer_name, peer = "plain torch", partial(in_plain_torch, kind, index, size)
    else:
        peer_name, peer = "torch_scatter", caller(PEER, name, index, size)
    ours = caller(ox.torch_scatter, name, index, size)
    # The peers give a group of one entry no finite gradient of its deviation.
    torch.testing.assert_close(ours(src), peer(src), rtol=1e-4, atol=1e-4)
    steps = [forward_and_backward(own, [src]) for own in (ours, peer)]
    target = Target(each=0.7 if is_small else TARGETS[name])
    options = {"cpu": target, "same_result": name != "scatter_std", "turns": 3}
    race(name, workload, steps[0], {peer_name: steps[1]}, **options)
