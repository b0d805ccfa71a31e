"""The compiled module, from csrc/bindings. Kernels write into tensors that the caller allocates."""

from collections.abc import Callable
from typing import TypeAlias, TypedDict, type_check_only

from torch import Tensor

_Tensors: TypeAlias = tuple[Tensor | None, ...]
_Csr: TypeAlias = _Tensors  # ptr, index, edge
_Ends: TypeAlias = _Tensors  # ptr, perm and batch of the sources, then of the targets
_Ties: TypeAlias = _Tensors  # x, weight, best

_Settings: TypeAlias = tuple[str, int, float, float, float]  # score, heads, scale, slope, dropout
_Inputs: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]
_Results: TypeAlias = tuple[Tensor, Tensor]  # out, stats

@type_check_only
class _BuildInfo(TypedDict):
    compiler: str
    instruction_sets: list[str]
    openmp: bool
    cuda: str | None
    cuda_architectures: str | None

MAX_COUNT: int
HEAD_MULTIPLE: int

# module.cpp
def build_info() -> _BuildInfo: ...
def instruction_set() -> str: ...
def set_instruction_set(name: str, /) -> None: ...
def launch_count() -> int: ...  # This and the next exist only in a build with CUDA.
def set_dry_run(is_on: bool, /) -> None: ...
def aggregate(
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    csr: _Csr,
    reduce: str,
    transposed: bool,
    column_ptr: Tensor | None,
    ties: _Ties,
    /,
) -> None: ...
def aggregate_complete(
    out: Tensor, x: Tensor, perm: _Csr, batch: _Csr, reduce: str, self_pairs: bool, /
) -> None: ...
def edge_dot(
    out: Tensor, at_targets: Tensor, at_sources: Tensor, csr: _Csr, reduce: str, ties: _Ties, /
) -> None: ...

# attention.cpp
def attend_edges(
    settings: _Settings,
    inputs: _Inputs,
    results: _Results,
    grads: _Tensors,
    by_target: _Csr,
    by_source: _Csr,
    loops: int,
    vectors: _Tensors,
    /,
) -> None: ...
def attend_pairs(
    settings: _Settings,
    inputs: _Inputs,
    results: _Results,
    grads: _Tensors,
    ends: _Ends,
    self_pairs: bool,
    /,
) -> None: ...
def attend_sorted(
    settings: _Settings,
    inputs: _Inputs,
    results: _Results,
    grads: _Tensors,
    ends: _Ends,
    events: Tensor,
    fill_events: Callable[[], None],
    max_scores: Tensor | None,
    /,
) -> None: ...

# attend_radial.cpp
def attend_radial(
    settings: tuple[float, float, float],
    inputs: _Tensors,
    results: tuple[Tensor, Tensor],
    grads: _Tensors,
    ends: _Ends,
    self_pairs: bool,
    /,
) -> None: ...

# film_sum.cpp
def film_sum(
    out: Tensor,
    grad_gate: Tensor | None,
    x: Tensor,
    gate: Tensor,
    shift: Tensor,
    grad: Tensor | None,
    by_source: bool,
    activation: str,
    slope: float,
    graph: _Csr | _Ends,
    self_pairs: bool,
    /,
) -> None: ...

# messages.cpp
def messages(
    out: Tensor,
    stats: Tensor,
    value: tuple[object, ...],
    gate: tuple[object, ...],
    weight: Tensor | None,
    grads: tuple[object, ...],
    reduce: str,
    eps: float,
    shares_edge: bool,
    heads: int,
    width: int,
    sources: int,
    by_target: _Csr,
    by_source: _Csr,
    /,
) -> None: ...

# index_keys.cpp
def counting_sort(
    ptr: Tensor,
    order: Tensor,
    sorted_payload: Tensor | None,
    keys: Tensor,
    payload: Tensor | None,
    /,
) -> tuple[int, int, bool]: ...
def sort_edges(csr_csc: tuple[Tensor, ...], edges: Tensor, /) -> None: ...
def narrow_keys(copy: Tensor, keys: Tensor, /) -> list[tuple[int, int]]: ...
def sort_keys(findings: Tensor, copy: Tensor, arrays: _Tensors, keys: Tensor, /) -> None: ...
def add_self_loops(
    results: tuple[Tensor, ...], edges: Tensor, by_target: _Csr, by_source: _Csr, /
) -> None: ...
def check_batch(verdicts: Tensor, batch: Tensor, edge_index: Tensor, /) -> None: ...

# host_edges.cpp
class HostEdges: ...

def host_edges(edge_index: Tensor, sources: int, targets: int, /) -> HostEdges | None: ...
def host_slots(
    edges: HostEdges, edge_type: Tensor, relations: int, /
) -> tuple[list[int], list[int], HostEdges, HostEdges, HostEdges, HostEdges]: ...
def sum_edges(
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    edges: HostEdges,
    is_mean: bool,
    transposed: bool,
    /,
) -> None: ...

# by_group.cpp
class HostGroups:
    @property
    def size(self) -> int: ...
    @property
    def items(self) -> int: ...
    def copy_to(self, group_of: Tensor, /) -> None: ...

_Groups: TypeAlias = HostGroups | tuple[Tensor, Tensor, Tensor]  # ptr, perm, group_of

def host_groups(index: Tensor, is_offsets: bool, items: int, size: int, /) -> HostGroups | None: ...
def sum_groups(
    out: Tensor, x: Tensor, groups: _Groups, is_mean: bool, transposed: bool, /
) -> None: ...
def summarize_groups(
    out: Tensor,
    second: Tensor,
    x: Tensor,
    groups: _Groups,
    summary: str,
    limit: float,
    keeps_limit: bool,
    /,
) -> None: ...
def spread_groups(
    out: Tensor,
    first: Tensor,
    second: Tensor,
    x: Tensor | None,
    y: Tensor | None,
    groups: _Groups,
    spread: str,
    /,
) -> None: ...

# norm_relu.cpp
def norm_relu(
    out: Tensor,
    statistics: Tensor,
    x: Tensor,
    counts: Tensor | None,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    /,
) -> None: ...
def norm_relu_backward(
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad: Tensor,
    out: Tensor,
    statistics: Tensor,
    x: Tensor,
    counts: Tensor | None,
    weight: Tensor,
    /,
) -> None: ...

# tree_layer.cpp
def tree_layer(
    out: Tensor,
    hidden: Tensor,
    statistics: Tensor,
    x: Tensor,
    parameters: Tensor,
    sources: Tensor,
    counts: Tensor | None,
    first_root: int,
    type: str,
    /,
) -> None: ...
def tree_layer_backward(
    grad_x: Tensor,
    grad_parameters: Tensor,
    grad: Tensor,
    hidden: Tensor,
    statistics: Tensor,
    x: Tensor,
    parameters: Tensor,
    sources: Tensor,
    counts: Tensor | None,
    first_root: int,
    type: str,
    /,
) -> None: ...
