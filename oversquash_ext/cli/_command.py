"""What the commands share."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from oversquash_ext.training._errors import UserError
from oversquash_ext.training._files import explained, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Report = dict[str, Any]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def available_devices() -> list[torch.device]:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [torch.device("cpu"), *(torch.device("cuda", card) for card in cards)]


def parse_device(name: str) -> torch.device:
    devices = {str(device): device for device in available_devices()}
    device = devices.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise UserError(f"no device '{name}' here; choose from {', '.join(devices)}")
    return device


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def as_png(figure: "Figure") -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()


def write_files(folder: Path, files: dict[str, bytes]) -> list[str]:
    """Makes the folder if need be, and returns the files' paths."""
    with explained("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return [str(folder / name) for name in files]
