"""Loads what a flag names as FILE:FUNCTION."""

import hashlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import explained, file_size


class UserCode:
    """Runs each file once, however many flags name it."""

    def __init__(self) -> None:
        self._loaded: dict[Path, ModuleType] = {}

    def function(self, flag: str, text: str) -> Any:
        file, _, name = text.rpartition(":")
        if not file or not name.isidentifier():
            raise UserError(f"{flag} takes FILE:FUNCTION, such as net.py:make, and not {text!r}")
        path = Path(os.path.expanduser(file)).resolve()
        if path not in self._loaded:
            self._loaded[path] = _run(path)
        if not callable(found := getattr(self._loaded[path], name, None)):
            raise UserError(f"{flag}: {path} has no function or class {name}")
        return found


def _run(path: Path) -> ModuleType:
    file_size(path)
    with explained("read", path):
        source = path.read_bytes()
    # A name that no import finds, so workers get this very code, and no library is hidden.
    module = ModuleType(f"user_file_{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # For its neighbours, as when Python runs it.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    return module
