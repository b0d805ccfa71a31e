"""Notes each change in the metadata of a `state_dict`, which leaves its keys as they are.

The notes are stored in users' files. Changing them takes a new `VERSION`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.steps.totals import StepTotals

KEY, VERSION = "oversquash_ext", 1
# For each changed layer, its steps in each pass that a call makes.
Counts = list[tuple[int, ...]] | None


class PairOptions(TypedDict):
    """The options that `FullyAdjacent` and `fully_adjacent` share."""

    single_graph: bool
    self_pairs: bool
    edge_weight: float | Literal["mean"] | None
    edge_attr: Any  # None, a number, a tensor, or the name of a parameter or buffer
    edge_type: int | None
    max_pairs: int


class Placement(TypedDict):
    """Where `fully_adjacent` put the pairs."""

    layer: list[str]
    is_named: bool  # or else taken to be last
    has_example: bool
    steps: list[int] | Literal["all"] | None
    keep_edges: bool
    check_batch: bool


class Change(PairOptions, Placement):
    """One call of `fully_adjacent`."""

    counted_steps: tuple[Counts, Counts]  # with an example: in evaluation, and in training


class Notes(TypedDict, total=False):
    """Those of one module. The names in them start from that module."""

    fully_adjacent: Change
    wrapper: PairOptions
    accelerated: bool
    changed_layer: str  # its name in the model that was changed


def pair_options(values: PairValues, single_graph: bool, self_pairs: bool) -> PairOptions:
    features = values.attr_path or values.edge_attr
    return {
        "single_graph": bool(single_graph),
        "self_pairs": bool(self_pairs),
        "edge_weight": "mean" if values.is_mean else values.edge_weight,
        "edge_attr": features.detach() if isinstance(features, Tensor) else features,
        "edge_type": values.edge_type,
        "max_pairs": values.max_pairs,
    }


def note(metadata: dict[str, Any], notes: Notes) -> None:
    metadata.setdefault(KEY, {"version": VERSION}).update(notes)


def remember(module: nn.Module, notes: Notes) -> RemovableHandle:
    return module.register_state_dict_post_hook(partial(_note_fixed, notes))


def _note_fixed(notes: Notes, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
    note(metadata, notes)


@dataclass(eq=False)
class RememberChange:
    """The `state_dict` hook of a model that `fully_adjacent` has changed."""

    placement: Placement
    values: PairValues
    totals: StepTotals | None
    single_graph: bool
    self_pairs: bool

    def __call__(self, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
        latest = [None, None] if self.totals is None else self.totals.latest
        in_evaluation, in_training = (None if own is None else [*own.values()] for own in latest)
        change: Change = {
            **self.placement,
            **pair_options(self.values, self.single_graph, self.self_pairs),
            "counted_steps": (in_evaluation, in_training),
        }
        note(metadata, {"fully_adjacent": change})
