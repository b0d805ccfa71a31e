"""The only importer of the compiled module."""

import importlib.metadata
import os
import warnings

# First, so that the binary finds torch's OpenMP runtime loaded and shares its threads.
import torch

try:
    import oversquash_ext._C as binary
except ModuleNotFoundError as error:
    raise ImportError(
        f"oversquash_ext was imported from {os.path.dirname(__file__)}, which holds no compiled "
        "module. When Python starts in the repository root, that source folder hides an installed "
        "copy: start Python in another folder, or install with `pip install -e .`."
    ) from error

__all__ = ["HEAD_MULTIPLE", "MAX_COUNT", "__version__", "binary", "has_kernels", "needs_reference"]
__version__ = importlib.metadata.version("oversquash-ext")

MAX_COUNT = binary.MAX_COUNT
HEAD_MULTIPLE = binary.HEAD_MULTIPLE
# ROCm builds of torch also call their devices "cuda".
_SERVES_CUDA = binary.build_info()["cuda"] is not None and torch.version.hip is None
_warned_devices: set[str] = set()

if _chosen := os.environ.get("OVERSQUASH_ISA"):
    try:
        binary.set_instruction_set(_chosen.lower())
    except ValueError as error:
        raise ImportError(f"OVERSQUASH_ISA: {error}") from None


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and _SERVES_CUDA)


def needs_reference(device: torch.device) -> bool:
    """Whether plain PyTorch must stand in for the kernels. Says so once for each kind of device."""
    if has_kernels(device):
        return False
    # torch.compile cannot trace a warning.
    if not torch.compiler.is_compiling() and device.type not in _warned_devices:
        _warned_devices.add(device.type)
        remedy = " To build them, reinstall with nvcc on PATH and OVERSQUASH_CUDA=ON."
        warnings.warn(
            f"oversquash-ext has no kernels for '{device.type}' devices, and uses its slower plain "
            f"PyTorch reference there.{remedy if device.type == 'cuda' else ''}",
            stacklevel=2,
        )
    return True
