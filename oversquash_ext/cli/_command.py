"""What the commands share."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from oversquash_ext.training._errors import UserError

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
