"""Names a model's parts as they are called without `torch.compile` and data parallelism."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from oversquash_ext._compat.checkpoints import COMPILED_CHILD, metadata_of, state_with

Rename = Callable[[str], str]


def plain_name(name: str, is_parallel: bool) -> str:
    parts = [part for part in name.split(".") if part != COMPILED_CHILD]
    return ".".join(parts[is_parallel and parts[:1] == ["module"] :])


def is_parallel(model: nn.Module) -> bool:
    inner = getattr(model, COMPILED_CHILD, model)
    return isinstance(inner, (nn.DataParallel, nn.parallel.DistributedDataParallel))


def seems_parallel(state: Mapping[str, Any], plain_keys: set[str]) -> bool:
    """Whether a `state_dict` is that of a parallel wrapper round a model with these keys."""
    with_wrapper, without = (
        sum(plain_name(key, is_wrapped) in plain_keys for key in state)
        for is_wrapped in (True, False)
    )
    return with_wrapper > without


def names_in(model: nn.Module, plain: Rename) -> Rename:
    """Undoes `plain` for the model's modules, keys and members."""
    modules = {plain(name): name for name, _ in model.named_modules(remove_duplicate=False)}

    def own_name(name: str) -> str:
        if name in modules:
            return modules[name]
        owner, _, member = name.rpartition(".")
        return joined(own_name(owner), member)

    return own_name


def joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}".strip(".")


def renamed(state: Mapping[str, Any], rename: Rename) -> dict[str, Any]:
    """Where a wrapper and its module get one name, their metadata is merged."""
    metadata: dict[str, Any] = {}
    for name, own in metadata_of(state).items():
        metadata.setdefault(rename(name), {}).update(own)
    return state_with(((rename(key), value) for key, value in state.items()), metadata)
