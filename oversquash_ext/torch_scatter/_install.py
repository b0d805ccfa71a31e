"""Gives this package the name `torch_scatter`."""

import importlib
import importlib.machinery
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

_NAME = "torch_scatter"
_PYG_FLAGS = "torch_geometric.typing"
_LIBRARIES: list[torch.library.Library] = []  # Its ops last as long as a library does.


def install() -> None:
    """Makes `import torch_scatter` and its submodules find this package, in this process.

    A second call does nothing. PyG goes on using its own code, so its results stay the same.

    Raises:
        RuntimeError: if the real package is already imported.

    Examples:
        >>> ox.torch_scatter.install()
        >>> import torch_scatter
        >>> torch_scatter is ox.torch_scatter
        True
    """
    package = sys.modules[__package__]
    if (present := sys.modules.get(_NAME)) is package:
        return
    if present is not None:
        raise RuntimeError(
            f"torch_scatter is already imported, from {getattr(present, '__file__', 'memory')}. "
            "Call install() before anything imports it, as PyG does, or uninstall that package."
        )
    for found in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        if "._" not in found.name:
            alias = _NAME + found.name.removeprefix(__package__)
            sys.modules[alias] = importlib.import_module(found.name)
    sys.modules[_NAME] = package
    if not _LIBRARIES:
        _define_ops(package)
        sys.meta_path.insert(0, _HiddenFromPyg)


def _define_ops(package: ModuleType) -> None:
    """Saved TorchScript programs call `torch.ops.torch_scatter`, and so does some code."""
    reductions = ("sum", "mean", "min", "max")
    arguments = {
        **{f"scatter_{own}": "int dim, Tensor? out, int? size" for own in (*reductions, "mul")},
        **{f"segment_{own}_coo": "Tensor? out, int? size" for own in reductions},
        **{f"segment_{own}_csr": "Tensor? out" for own in reductions},
        **dict.fromkeys(("gather_coo", "gather_csr"), "Tensor? out"),
    }
    _LIBRARIES.append(library := torch.library.Library(_NAME, "FRAGMENT"))
    for name, others in arguments.items():
        if hasattr(torch.ops.torch_scatter, name):  # A failed import of the real one left it.
            continue
        results = "(Tensor, Tensor)" if "_min" in name or "_max" in name else "Tensor"
        schema = f"{name}(Tensor src, Tensor index, {others}) -> {results}"
        library.define(schema, alias_analysis="CONSERVATIVE")
        library.impl(name, getattr(package, name), "CompositeImplicitAutograd")


class _HiddenFromPyg:
    """An import hook. With torch_scatter, PyG would treat ties and infinities in another way."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _PYG_FLAGS:
            return None
        finders = [own for own in sys.meta_path if own is not _HiddenFromPyg]
        spec: Any = next(filter(None, (own.find_spec(name, path, target) for own in finders)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hide(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _PYG_FLAGS:
                    vars(module).update(torch_scatter=object, WITH_TORCH_SCATTER=False)

            spec.loader.exec_module = execute_and_hide
        return spec
