"""Carries a value to a worker, with the lambdas and notebook classes that it holds."""

import io
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext._compat.pyg import is_generated_module
from oversquash_ext._tools.compare.fingerprint import is_installed


class Parcel:
    def __init__(self, value: object) -> None:
        import cloudpickle  # Every command loads this module, and few have workers.

        self.absent = [name for name in list(sys.modules) if _is_only_here(name)]
        with ExitStack() as undo:
            for name in set(self.absent) - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            try:
                # A plain pickle would repeat a data set's storage for each graph that views it.
                torch.save(value, content := io.BytesIO(), cloudpickle)
            except Exception as error:
                raise UserError(
                    f"the model, loss, metric or data cannot be sent to a worker: {error}. Use one "
                    "worker, or keep that object out of them."
                ) from error
        self.content = content.getvalue()

    def opened(self) -> Any:
        for name in self.absent:  # PyG looks up the module of each layer's class.
            sys.modules.setdefault(name, ModuleType(name))
        return torch.load(io.BytesIO(self.content), weights_only=False)


def _is_only_here(name: str) -> bool:
    """Whether a loaded module is one that a worker could not import."""
    module, package = sys.modules[name], name.partition(".")[0]
    if type(module) is not ModuleType or module.__name__ != name or package == "__main__":
        return False
    if is_generated_module(name):
        return True
    if is_installed(name) or getattr(module, "__file__", None) is None:
        return False
    return not any(finder.find_spec(package, None) for finder in sys.meta_path)
