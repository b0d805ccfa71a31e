import torch

from oversquash_ext._common.errors import UserError


def available_devices() -> list[torch.device]:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [torch.device("cpu"), *(torch.device("cuda", card) for card in cards)]


def parse_device(name: str) -> torch.device:
    devices = {str(device): device for device in available_devices()}
    device = devices.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise UserError(f"no device '{name}' here; choose from {', '.join(devices)}")
    return device
