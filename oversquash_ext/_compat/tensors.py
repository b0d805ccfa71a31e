"""Reaches below the public API of tensors, streams and the autograd graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

# torch's own functions. PyG puts wrappers in the place of some, such as `torch.index_select`.
builtin_functions = torch._C._VariableFunctions
# Sees a tensor subclass as a plain tensor.
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
# Tells one run of backward from another. It is -1 outside any.
backward_pass_id = torch._C._current_graph_task_id
# Autograd numbers the nodes that a thread creates.
next_node_number = torch._C._autograd._get_sequence_nr

_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def version(tensor: Tensor) -> int:
    """Counts the changes in place. A tensor made under inference_mode has no count."""
    return tensor._version


def stream_key(device: torch.device) -> int | None:
    """Tells the current CUDA stream from others, in a tenth of the time of `current_stream`."""
    if device.type != "cuda":
        return None
    if _raw_stream is None:
        return torch.cuda.current_stream(device).cuda_stream
    return _raw_stream(device.index)


def without_storage(
    kind: Any, shape: Iterable[int], dtype: torch.dtype, device: torch.device
) -> Any:
    """Makes an instance of a tensor subclass that has a shape, and holds no values."""
    tensor = Tensor._make_wrapper_subclass(kind, tuple(shape), dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # Or an extension would read a null pointer.
    return tensor


def with_storage_of(kind: Any, tensor: Tensor) -> Any:
    """Makes an instance of a tensor subclass that shares only the values of `tensor`."""
    return Tensor._make_subclass(kind, tensor.data)


def saved_tensor_hook() -> Any:
    """Returns what takes the tensors that autograd saves, as non-reentrant checkpointing does."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]


def is_in_function_forward() -> bool:
    """Whether a custom autograd.Function is running its `forward`, which differs from no_grad."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def qualified_op_name(func: Any) -> str | None:
    """Returns "library::op" for `torch.ops.library.op`."""
    return getattr(func, "_qualified_op_name", None)


def mutates_arguments(op: Any) -> bool:
    return op._schema.is_mutable


def _nodes_behind(nodes: Iterable[Any], first_number: int) -> set[Any]:
    """Returns autograd nodes and all that feed them, back to the one of `first_number`."""
    waiting, found = list(nodes), set()
    while waiting:
        node = waiting.pop()
        is_leaf = node is None or hasattr(node, "variable")
        if not is_leaf and node._sequence_nr() >= first_number and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def node_numbers(nodes: Iterable[Any], first_number: int) -> set[int]:
    """Returns the numbers of autograd nodes and of all that feed them, from `first_number` on."""
    return {node._sequence_nr() for node in _nodes_behind(nodes, first_number)}


def tag_autograd_nodes(outputs: Iterable[Tensor], first_number: int, key: Any, tag: Any) -> None:
    """Attaches `tag` to the nodes behind `outputs`, back to the one of `first_number`."""
    for node in _nodes_behind((output.grad_fn for output in outputs), first_number):
        node.metadata.setdefault(key, tag)


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    return tensor._base


def tag_of_running_node(key: Any) -> Any:
    """Returns what `tag_autograd_nodes` attached to the node that backward is running, if any."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node.metadata.get(key)
