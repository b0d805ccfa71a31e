"""Reads a layer's bytecode for the attributes that one call may write, and a later one read."""

import dis
import inspect
from itertools import pairwise

from torch import Tensor, nn

from oversquash_ext._convert.bytecode import reachable
from oversquash_ext._convert.state.attributes import Attribute, is_users_code, owners

_DATA_NAMES = ("batch", "data", "graph")
_BY_NAME = {"setattr", "register_buffer", "__dict__", "vars"}
_IN_PLACE = {"setdefault", "update", "append", "extend", "insert", "add", "copy_", "fill_", "add_"}


def find_suspects(layer: nn.Module) -> list[Attribute]:
    """Errs towards too many. It skips the code of torch and PyG, whose caches are known."""
    holders, found = list(owners(layer)), []
    classes = {kind for _, owner in holders for kind in type(owner).__mro__}
    written, read, mutates = set[str](), set[str](), False
    for code in reachable([kind for kind in classes if is_users_code(kind.__module__)]):
        texts = {
            value for value in code.co_consts if isinstance(value, str) and value.isidentifier()
        }
        # What is stored in a Data, or in any argument of `forward`, is no state of the layer.
        arguments = [
            name
            for name in code.co_varnames[1 : code.co_argcount]
            if code.co_name == "forward" or name in _DATA_NAMES
        ]
        for before, step in pairwise(dis.get_instructions(code)):
            if step.opname == "STORE_ATTR":
                if not (before.opname == "LOAD_FAST" and before.argval in arguments):
                    written.add(step.argval)
            elif step.opname == "LOAD_ATTR":
                read.add(step.argval)
            mutates |= step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        read |= texts
        written |= texts if _BY_NAME.intersection(code.co_names) else set()
        mutates |= bool(_IN_PLACE.intersection(code.co_names))
    for path, owner in holders:
        is_users = is_users_code(type(owner).__module__)
        for name in sorted(read):
            value = inspect.getattr_static(owner, name, None)
            value = getattr(owner, name, None) if value is None else value
            is_mutable = isinstance(value, (dict, list, set, Tensor)) and is_users
            is_weight = isinstance(value, (nn.Module, nn.Parameter, property))
            may_be_set = name in written and (is_users or hasattr(owner, name))
            if not (is_weight or name == "__dict__") and (may_be_set or (mutates and is_mutable)):
                found.append(Attribute(path, name))
    return found
