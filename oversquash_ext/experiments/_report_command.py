"""Write the paper's tables and figures from a folder of runs, ours beside the published ones."""

import argparse
import csv
import io
import os
import re
from pathlib import Path

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import write_files
from oversquash_ext._common.output import as_png, printable
from oversquash_ext.experiments import _compare_report as compare
from oversquash_ext.experiments._report import LEGEND, Cell, Section, StoredRun
from oversquash_ext.experiments.qm9 import _report as qm9
from oversquash_ext.experiments.tree import _report as tree
from oversquash_ext.experiments.tu import _report as tu
from oversquash_ext.experiments.varmisuse import _report as varmisuse
from oversquash_ext.training._folder import RESULT, RUN, read_result
from oversquash_ext.training._formats import read_json
from oversquash_ext.training._shapes import check_shape

_EXPERIMENTS = (tree, tu, qm9, varmisuse, compare)
# Other runs are parts of these.
_SHAPES = {name: shapes for own in _EXPERIMENTS for name, shapes in own.SHAPES.items()}
# Where a formula would start, if the file were opened with any of the usual separators.
_FORMULA = re.compile(r"""(?<![^\s,;:|"])(?=[-=+@\uff0d\uff1d\uff0b\uff20])""")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run, or a folder of runs")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: report/ in the folder")


def run(options: argparse.Namespace) -> Record:
    runs, left_out = _gather(options.folder)
    if not runs and not left_out:
        raise UserError(f"there are no runs in {options.folder}")
    sections = [one for own in _EXPERIMENTS for one in own.sections(runs)]
    sections.append(_list_runs(runs, left_out))
    files = {"report.md": _markdown(sections).encode()}
    for section in sections:
        files[f"{section.stem}.csv"] = _csv(section.records).encode()
        if section.figure is not None:
            files[f"{section.stem}.png"] = as_png(section.figure)
    out = options.out or options.folder / "report"
    identity = os.path.relpath(options.folder.resolve(), out.resolve())  # They may move together.
    return {
        "ok": True,
        "runs": len(runs),
        "left_out": left_out,
        "files": write_files(out, files, identity),
        "tables": {section.stem: section.records for section in sections},
    }


def _gather(root: Path) -> tuple[list[StoredRun], dict[str, str]]:
    """The runs with a result, and why each of the others has none."""
    runs, left_out = [], {}
    for path in sorted(root.rglob(RUN)):
        folder = path.parent
        name = folder.resolve().name if folder == root else str(folder.relative_to(root))
        try:
            stored = read_json(path, "run")
            if stored["experiment"] not in _SHAPES:
                continue
            config, figures = _SHAPES[stored["experiment"]]
            check_shape(path, stored["config"], config, "config")
            if (folder / RESULT).exists():
                result = read_result(folder)
                check_shape(
                    folder / RESULT, result, figures(result) if callable(figures) else figures
                )
                runs.append(StoredRun(name, stored["experiment"], stored["config"], result))
            else:
                left_out[name] = "unfinished: still running, or killed"
        except UserError as error:
            left_out[name] = str(error)
    return runs, left_out


def _list_runs(runs: list[StoredRun], left_out: dict[str, str]) -> Section:
    table = [["run", "minutes", "stopped", "departures from the protocol"]]
    for run in runs:
        result = run.result
        minutes, departures = f"{result['seconds'] / 60:.1f}", "; ".join(result["departures"])
        table.append([run.name, minutes, result["stopped"] + run.marks, departures])
    table += [[name, "", reason, ""] for name, reason in left_out.items()]
    keys = ("run", "minutes", "stopped", "departures")
    records: list[dict[str, Cell]] = [dict(zip(keys, row, strict=True)) for row in table[1:]]
    return Section("runs", "Runs", "Every run that was found.", table, records)


def _markdown(sections: list[Section]) -> str:
    lines = ["# Results beside those of Alon & Yahav (ICLR 2021)", "", LEGEND]
    for section in sections:
        header, *rows = ([_as_text(cell) for cell in row] for row in section.table)
        lines += ["", f"## {section.title}", "", section.caption, ""]
        lines += [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        if section.figure is not None:
            lines += ["", f"![{section.title}]({section.stem}.png)"]
    return "\n".join(lines) + "\n"


def _as_text(cell: str) -> str:
    """Names come from users' files, and must not act as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&~$]|:(?=//)|(?<=www)\.)", r"\\\1", printable(cell))


def _csv(records: list[dict[str, Cell]]) -> str:
    def inert(cell: Cell) -> Cell:
        return _FORMULA.sub("'", printable(cell)) if isinstance(cell, str) else cell

    writer = csv.writer(text := io.StringIO())
    writer.writerow(records[0])
    writer.writerows(map(inert, record.values()) for record in records)
    return text.getvalue()


def describe(report: Record) -> list[str]:
    return [
        *(f"Left out {name}: {reason}" for name, reason in report["left_out"].items()),
        f"From {report['runs']} runs:",
        *report["files"],
    ]
