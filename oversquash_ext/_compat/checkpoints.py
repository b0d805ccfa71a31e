"""What torch puts into a `state_dict` beside the weights and their names."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

# The name under which `torch.compile` holds the module that it wraps.
COMPILED_CHILD = "_orig_mod"


def metadata_of(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each module's notes, by its name. `torch.save` keeps them, and a plain `dict` does not."""
    return getattr(state, "_metadata", {})


def state_with(entries: Iterable[tuple[str, Any]], metadata: Mapping[str, Any]) -> dict[str, Any]:
    state: Any = OrderedDict(entries)
    state._metadata = metadata
    return state
