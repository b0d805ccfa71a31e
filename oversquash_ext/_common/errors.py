import json
import math
from collections.abc import Collection
from itertools import islice


class UserError(Exception):
    """Something that the user can mend. The command prints it without a traceback."""


def brief(value: object) -> str:
    """The start of its JSON, however long or deeply nested it is."""
    text = "".join(islice(json.JSONEncoder(default=repr).iterencode(value), 100))
    return text if len(text) <= 40 else f"{text[:37]}..."


def check_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    if not least <= value <= most or value == math.inf:
        bounds = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise UserError(f"{name} must be {bounds}, not {value}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
