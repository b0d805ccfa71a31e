import math
from collections.abc import Collection


class UserError(Exception):
    """Something that the user can mend. The command prints it without a traceback."""


def check_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    if not least <= value <= most or value == math.inf:
        bounds = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise UserError(f"{name} must be {bounds}, not {value}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
