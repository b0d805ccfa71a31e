"""The file that `save` writes, and the others that remember a change."""

import io
import os
import pickle
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from oversquash_ext._common import files
from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._compat.checkpoints import metadata_of
from oversquash_ext._convert.remembering import KEY, VERSION, Notes
from oversquash_ext._tools.saving.changes import Changes
from oversquash_ext.training._shapes import checked

File = str | os.PathLike[str] | IO[bytes]
FORMAT = "oversquash-model"


def write(file: File, state: Mapping[str, Any], changes: Changes, extra: dict[str, Any]) -> None:
    record = {"format": FORMAT, "version": VERSION, "changes": changes, "state_dict": state}
    if taken := record.keys() & extra.keys():
        raise UserError(f"the file has its own {min(taken)!r}. Choose another keyword.")
    try:
        content = files.packed_tensors(record | extra)
        code = ", ".join(_code_in(content))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        code = f"more ({error})"
    if code:
        raise UserError(
            f"the file takes tensors and plain values, and got {code}. Pass an optimizer's "
            "state_dict(), a NumPy number's item(), and a configuration as a dict."
        )
    if not isinstance(file, (str, os.PathLike)):
        file.write(content)
    elif os.path.exists(file) and not os.path.isfile(file):  # A rename would replace a pipe.
        Path(file).write_bytes(content)
    else:
        path = Path(file).resolve()
        try:  # Every rank of a parallel training may be writing the same path.
            files.write_through(path.with_name(f".{uuid.uuid4().hex}.partial"), path, content)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(file)) from None


def _code_in(content: bytes) -> list[str]:
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)))


def read(file: File) -> Any:
    content = Path(file).read_bytes() if isinstance(file, (str, os.PathLike)) else file.read()
    try:
        files.check_archive(zipfile.ZipFile(io.BytesIO(content)), len(content))
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # These two raise a dozen types on a damaged file.
        cause = "it is damaged, or was not written by oversquash_ext.save or torch.save"
        with suppress(Exception):
            if isinstance(error, pickle.UnpicklingError) and (code := _code_in(content)):
                cause = (
                    f"it holds pickled code ({', '.join(code[:3])}). If you trust it, open it with "
                    "torch.load(..., weights_only=False), and pass its state_dict"
                )
        raise UserError(f"{cause}.") from error


def contents(record: Any) -> tuple[Mapping[str, Any], Changes | None]:
    """Returns the `state_dict`, and the changes if `save` wrote the record."""
    if not isinstance(record, Mapping):
        raise UserError(f"it holds a {type(record).__name__}, and no state_dict.")
    state = record.get("state_dict", record)  # Lightning has this key too.
    is_ours = isinstance(kind := record.get("format"), str) and kind == FORMAT
    if is_ours:
        _check_version(record)
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise UserError("it holds no state_dict.")
    notes = notes_in(state)
    if is_ours:
        return state, checked(record.get("changes"), Changes, "changes")
    if notes:
        return state, None
    if inner := [key for key, own in state.items() if isinstance(own, Mapping) and notes_in(own)]:
        raise UserError(f"it holds more than a model. Pass torch.load(...)[{inner[0]!r}].")
    if not any(isinstance(own, Tensor) for own in state.values()):
        raise UserError("it was not written by oversquash_ext.save, and is no state_dict.")
    raise UserError(
        "it does not say how the model was changed. It may come from an unchanged model or an "
        "earlier release, or have been copied to a plain dict. Change the model as it was in "
        "training, and call model.load_state_dict."
    )


def notes_in(state: Mapping[str, Any]) -> dict[str, Notes]:
    found = {}
    for name, own in checked(metadata_of(state), dict[str, dict[Any, Any]], "metadata").items():
        if KEY in own:
            _check_version(checked(own[KEY], dict, "metadata"))
            found[name] = checked(own[KEY], Notes, "metadata")
    return found


def _check_version(record: Mapping[str, Any]) -> None:
    if type(version := record.get("version")) is not int or version != VERSION:
        raise UserError(
            f"it has format version {brief(version)}, and this release reads version {VERSION}. "
            "Upgrade oversquash-ext."
        )
