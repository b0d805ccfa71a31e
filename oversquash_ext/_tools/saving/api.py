"""`save` and `load`."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.nn.parameter import is_lazy

from oversquash_ext._common.errors import UserError
from oversquash_ext._convert.copying import trial_copy
from oversquash_ext._convert.find_layers import check_model
from oversquash_ext._convert.state.trials import kept_out_of_copies
from oversquash_ext._tools.saving import file, names
from oversquash_ext._tools.saving.changes import Changes, differences, gather, prepare_missing
from oversquash_ext._tools.saving.file import File

Model = TypeVar("Model", bound=nn.Module)


def save(model: nn.Module, path: File, **extra: Any) -> None:
    """Writes a model's weights, and how `fully_adjacent` and `accelerate` changed it.

    The file holds no pickled code, so `torch.load(path, weights_only=True)` opens it.

    Args:
        model: any model, changed or not. It may be wrapped by `torch.compile`, `DataParallel` or
            `DistributedDataParallel`, which leave no trace in the file.
        path: a path, which gets the whole file or stays as it was; or an open binary file.
        **extra: tensors and plain values to keep under these names, such as
            `optimizer=optimizer.state_dict()`.

    Raises:
        ValueError: if a value would need pickled code, or `model` is a part of the changed model.

    Examples:
        >>> import io
        >>> from torch_geometric.nn import GCN
        >>> model, file = ox.fully_adjacent(GCN(8, 16, num_layers=3)), io.BytesIO()
        >>> ox.save(model, file, epoch=7)
        >>> torch.load(io.BytesIO(file.getvalue()), weights_only=True)["epoch"]
        7
    """
    check_model(model)
    with _refusing("save", path, "write"):
        plain = partial(names.plain_name, is_parallel=names.is_parallel(model))
        state = model.state_dict()
        if lazy := [key for key, own in state.items() if is_lazy(own)]:
            raise UserError(f"'{lazy[0]}' has no shape yet. Call the model once before.")
        file.write(path, names.renamed(state, plain), _changes_of(model, plain), extra)


def load(model: Model, path: File | Mapping[str, Any]) -> Model:
    """Gives a model the saved weights, and the saved changes that it lacks, in place.

    The weights go to the model's own devices and dtypes. If anything is refused, the model stays
    as it was. Since `accelerate` keeps the results, a model may have it where the file does not.

    Args:
        model: built as the saved one was, and either unchanged or changed in the same way. It may
            be wrapped, as in `save`.
        path: a file that `save` wrote, by its path, open, or as `torch.load` returns it. The
            `state_dict` of a changed model serves too, alone or in a Lightning checkpoint.

    Returns:
        The same model.

    Raises:
        ValueError: if the model was changed otherwise, or the file is damaged, foreign or newer.
        RuntimeError: if the weights do not fit, as in `load_state_dict`.

    Examples:
        >>> import io
        >>> from torch_geometric.nn import GCN
        >>> ox.save(ox.fully_adjacent(GCN(8, 16, num_layers=3)), file := io.BytesIO())
        >>> model = ox.load(GCN(8, 16, num_layers=3), io.BytesIO(file.getvalue()))
        >>> ox.explain(model).splitlines()[0]
        'convs.2 (GCNConv): fully adjacent'
    """
    check_model(model)
    with _refusing("load", path, "keys" if isinstance(path, Mapping) else "read"):
        state, saved = file.contents(path if isinstance(path, Mapping) else file.read(path))
        plain = partial(names.plain_name, is_parallel=names.is_parallel(model))
        own_name = names.names_in(model, plain)
        if saved is None:
            is_parallel = names.seems_parallel(state, {*map(plain, model.state_dict())})
            plain_there = partial(names.plain_name, is_parallel=is_parallel)
            saved = gather(file.notes_in(state), state, plain_there)
            state = names.renamed(state, plain_there)
        present = _changes_of(model, plain)
        if found := "; ".join(differences(saved, present, state)):
            raise UserError(
                f"{found}. Load into a model that is unchanged, or changed in the same way. To "
                "take the weights alone, use model.load_state_dict."
            )
        steps = prepare_missing(model, saved, present, own_name)
    _load_all_or_none(model, names.renamed(state, own_name))
    for step in steps:
        step()
    return model


@contextmanager
def _refusing(action: str, path: object, method: str) -> Iterator[None]:
    is_path = isinstance(path, (str, os.PathLike))
    if not (is_path or hasattr(path, method)):
        raise TypeError(f"path must be a path or an open binary file, not {type(path).__name__}")
    try:
        yield
    except UserError as error:
        title = path if is_path else "the checkpoint"
        raise ValueError(f"Cannot {action} {title}: {error}") from error.__cause__


def _changes_of(model: nn.Module, plain: names.Rename) -> Changes:
    state = nn.Module.state_dict(model)  # The model's own method may drop the metadata.
    return gather(file.notes_in(state), state, plain)


def _load_all_or_none(model: nn.Module, state: Mapping[str, Any]) -> None:
    """`load_state_dict` copies all that fits before it raises."""
    before = model.state_dict()
    if any(map(is_lazy, before.values())):  # Their shapes could not be taken back.
        trial_copy(model, kept_out_of_copies(model)).load_state_dict(state)
        model.load_state_dict(state)
        return
    before = copy.deepcopy(before)
    try:
        model.load_state_dict(state)
    except BaseException:
        model.load_state_dict(before)
        raise
