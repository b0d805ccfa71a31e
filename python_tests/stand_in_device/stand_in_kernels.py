"""The kernels that the stand-in device lacks: ours, and those that torch has only for CUDA.

A call of ours first goes through its CUDA launcher in a dry run, which counts the launches. The CPU
kernel then does the arithmetic.
"""

import itertools

import torch

from oversquash_ext import _native

binary = _native.binary
_ATEN = torch.library.Library("aten", "IMPL")


def on_host(value):
    """CPU tensors over the same bytes."""
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return alias.set_(storage, value.storage_offset(), value.shape, value.stride())


def sort_keys(findings, copy, arrays, keys):
    """The CPU has no twin of this kernel. test_sorting.py holds both to the same results."""
    by_row = [arrays] if keys.dim() == 1 else [arrays[3:], arrays[:3]]
    keys, copy = torch.atleast_2d(keys, copy)
    for row, own, found, (ptr, *_) in zip(keys, copy, findings.view(-1, 3), by_row, strict=True):
        own.copy_(row.clamp(max=len(ptr) - 2).clamp(min=0))
        found[0], found[1] = row.aminmax() if len(row) else (2**63 - 1, -(2**63))
        found[2] = (row[1:] < row[:-1]).sum()
    for own, other, (ptr, *carried, order) in zip(copy, copy.flip(0), by_row, strict=True):
        in_order, places = own.sort(stable=True)
        ptr.copy_(torch.searchsorted(in_order, torch.arange(len(ptr), device="cpu")))
        order.copy_(places)
        for payload in carried:
            payload.copy_(other[places])


def _on_either_device(name, log):
    launcher = getattr(binary, name)
    arithmetic = sort_keys if name == "sort_keys" else launcher

    def call(*args):
        output = args[2] if name.startswith("attend") else args[0]
        if not (output[0] if isinstance(output, tuple) else output).is_cuda:
            return launcher(*args)
        before = binary.launch_count()
        launcher(*args)
        for _ in range(binary.launch_count() - before):
            log("launch", f"ours.{name}")
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return arithmetic(*on_host(args))

    return call


def _gru(driven, held, state, driven_bias=None, held_bias=None):
    assert driven.dtype == held.dtype == state.dtype
    if driven_bias is not None:
        assert driven_bias.dtype == driven.dtype
        driven, held = driven + driven_bias, held + held_bias
    driven, held = driven.chunk(3, 1), held.chunk(3, 1)
    reset, update = ((driven[gate] + held[gate]).sigmoid() for gate in (0, 1))
    candidate = (driven[2] + reset * held[2]).tanh()
    workspace = torch.cat([reset, update, candidate, state, held[2]], 1)
    return candidate + update * (state - candidate), workspace


def _gru_backward(grad, workspace, has_bias):
    reset, update, candidate, state, held = workspace.chunk(5, 1)
    grad_update = grad * (state - candidate) * update * (1 - update)
    grad_candidate = grad * (1 - update) * (1 - candidate * candidate)
    grad_reset = grad_candidate * held * reset * (1 - reset)
    grads = [
        torch.cat([grad_reset, grad_update, last], 1)
        for last in (grad_candidate, grad_candidate * reset)
    ]
    return *grads, grad * update, *(part.sum(0) if has_bias else None for part in grads)


def _lstm(driven, held, memory, driven_bias=None, held_bias=None):
    gates = driven + held if driven_bias is None else driven + held + driven_bias + held_bias
    enter, forget, candidate, leave = gates.chunk(4, 1)
    memory = forget.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * memory.tanh(), memory, gates


def _sequences(heads, ptr, key_ptr, longest, longest_key, dropout, is_causal):
    """Checks what flash attention requires, and returns each sequence's queries and keys."""
    assert heads[0].dtype in (torch.float16, torch.bfloat16)
    for x in heads:
        assert (x.dtype, x.shape[1:], x.stride(2)) == (heads[0].dtype, heads[0].shape[1:], 1)
        assert x.size(2) % 8 == x.stride(0) % 8 == x.stride(1) % 8 == x.data_ptr() % 16 == 0
    assert (dropout, is_causal) == (0, False)
    for own, most, x in ((ptr, longest, heads[0]), (key_ptr, longest_key, heads[1])):
        assert (own.dtype, own.is_contiguous(), own[-1]) == (torch.int32, True, len(x))
        assert most >= own.diff().max()
    assert torch.equal(ptr.diff() > 0, key_ptr.diff() > 0)
    runs = ([slice(*ends) for ends in itertools.pairwise(own.tolist())] for own in (ptr, key_ptr))
    return zip(*runs, strict=True)


def _by_head(rows, *heads):
    return (x[rows].transpose(0, 1).float() for x in heads)


def _flash(query, key, value, *options, scale):
    """As on tensor cores, the weights are rounded to 16 bits before they meet the values."""
    out, log_sums = torch.empty_like(query), torch.empty(query.size(1), query.size(0))
    for own, keys in _sequences((query, key, value), *options[:-1]):
        q, k, v = *_by_head(own, query), *_by_head(keys, key, value)
        scores = scale * q @ k.mT
        log_sums[:, own] = sums = scores.logsumexp(2).nan_to_num(torch.nan, neginf=torch.inf)
        weights = (scores - sums.unsqueeze(2)).exp().to(query.dtype).float()
        out[own] = (weights @ v).transpose(0, 1)
    return out, log_sums, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _flash_backward(grad, query, key, value, out, log_sums, *options, scale):
    assert log_sums.is_contiguous()
    grads = [torch.empty_like(x) for x in (query, key, value)]
    for own, keys in _sequences((query, key, value, grad, out), *options[:-2]):
        g, q, o, k, v = *_by_head(own, grad, query, out), *_by_head(keys, key, value)
        weights = (scale * q @ k.mT - log_sums[:, own, None]).exp()
        grad_scores = weights * (g @ v.mT - (g * o).sum(2, keepdim=True))
        weights, grad_scores = (x.to(query.dtype).float() for x in (weights, grad_scores))
        parts = scale * grad_scores @ k, scale * grad_scores.mT @ q, weights.mT @ g
        for whole, rows, part in zip(grads, (own, keys, keys), parts, strict=True):
            whole[rows] = part.transpose(0, 1)
    return grads


def _as_one_launch(name, function, log):
    def run(*args, **kwargs):
        log("launch", name)
        with torch.autocast("cpu", enabled=False):
            results = function(*on_host(args), **kwargs)
        return tuple(x if x is None else x.pin_memory().cuda(non_blocking=True) for x in results)

    _ATEN.impl(name, run, "CUDA")


def install(log):
    binary.set_dry_run(True)
    for name in (
        *("add_self_loops", "aggregate", "aggregate_complete", "attend_edges", "attend_pairs"),
        *("attend_radial", "attend_sorted", "check_batch", "edge_dot", "film_sum", "messages"),
        *("sort_keys", "spread_groups", "sum_groups", "summarize_groups"),
    ):
        setattr(binary, name, _on_either_device(name, log))
    _as_one_launch("_thnn_fused_gru_cell", _gru, log)
    _as_one_launch("_thnn_fused_gru_cell_backward", _gru_backward, log)
    _as_one_launch("_flash_attention_forward", _flash, log)
    _as_one_launch("_flash_attention_backward", _flash_backward, log)
    _ATEN.impl("_thnn_fused_lstm_cell", _lstm, "AutogradCUDA")
    # Forward mode makes zeros without memory, which the device cannot take over from the CPU.
    _ATEN.impl("_efficientzerotensor", torch.zeros, "CUDA")
