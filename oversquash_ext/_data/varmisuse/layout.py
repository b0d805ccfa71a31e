"""Finds each split's files, in the release's folders or in the re-chunked ones."""

import os
from pathlib import Path

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import explained

FOLDERS = {
    "train": "graphs-train",
    "valid": "graphs-valid",
    "seen": "graphs-test",
    "unseen": "graphs-testonly",
}
UNSEEN_PROJECTS = ("commandline", "humanizer", "lean")
GENERATED = "GENERATED.txt"  # Marks a folder of our own samples.
_SUFFIXES = (".gz", ".json", ".jsonl")


def locate(data: Path) -> dict[str, tuple[Path, ...]]:
    """Returns the files of each split. Only the unseen split may be empty."""
    root = Path(os.path.expanduser(data)).absolute()
    inside = _folders(root)
    if "graph-dataset" in inside and FOLDERS["train"] not in inside:  # As the release unpacks.
        return locate(inside["graph-dataset"])
    folders: dict[str, list[Path | None]] = {split: [] for split in FOLDERS}
    if inside.keys() & FOLDERS.values():
        folders = {split: [inside.get(name)] for split, name in FOLDERS.items()}
    else:
        for project, own in ((name, _folders(path)) for name, path in inside.items()):
            if project in UNSEEN_PROJECTS:
                folders["unseen"].append(own.get(FOLDERS["seen"]))
            else:
                for split, name in FOLDERS.items():
                    folders[split].append(own.get(name))
    files = {split: _files(own) for split, own in folders.items()}
    for split in ("train", "valid", "seen"):
        if not files[split]:
            raise UserError(
                f"{root} has no .gz, .json or .jsonl files in {FOLDERS[split]}/, nor in "
                f"PROJECT/{FOLDERS[split]}/ for a project other than {', '.join(UNSEEN_PROJECTS)}"
            )
    return files


def _files(folders: list[Path | None]) -> tuple[Path, ...]:
    paths = (path for folder in folders if folder is not None for path in _entries(folder))
    return tuple(path for path in paths if path.suffix.lower() in _SUFFIXES)


def _folders(root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in filter(Path.is_dir, _entries(root)):
        if (other := found.setdefault(path.name.lower(), path)) != path:
            raise UserError(f"{root} has both {other.name} and {path.name}; keep one of them")
    return found


def _entries(folder: Path) -> list[Path]:
    with explained("open the folder", folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
