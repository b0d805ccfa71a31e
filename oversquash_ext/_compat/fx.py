"""Keeps the hooks of an fx module, such as `to_hetero` returns, which its copies drop."""

from functools import partial
from typing import Any

from torch import nn
from torch.fx import GraphModule

_KEPT_BY_DEEPCOPY = "_user_preserved_attributes"


def keep_hooks_in_copies(module: nn.Module) -> None:
    if isinstance(module, GraphModule):
        tables = ("_forward_", "_state_dict_hooks")
        kept = {name: own for name, own in vars(module).items() if name.startswith(tables)}
        vars(module)["__reduce_ex__"] = kept["__reduce_ex__"] = partial(_reduced, module)
        module.meta.setdefault(_KEPT_BY_DEEPCOPY, {}).update(kept)


def _reduced(module: GraphModule, protocol: int) -> tuple[Any, ...]:
    """Moves the hooks to the state, which pickle sets once the module has been built anew."""
    build, (body, *others) = module.__reduce__()
    state = {"meta": module.meta, **module.meta[_KEPT_BY_DEEPCOPY]}
    return build, ({name: own for name, own in body.items() if name not in state}, *others), state
