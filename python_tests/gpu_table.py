"""Writes the races in gpu_check.py's results into the GPU table of docs/performance.md."""

import argparse
import json
import re
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
_SECTION = re.compile(r"(<!-- GPU figures -->\n).*?(<!-- end -->)", re.DOTALL)


def read_races(folders):
    """The last result of each race. A line that a timeout cut short is passed over."""
    races = {}
    for folder in folders:
        *lines, _ = (folder / "results.jsonl").read_text(encoding="utf-8").split("\n")
        for row in map(json.loads, lines):
            if "race" in row and row["outcome"] == "passed":
                races[row["test"]] = row["race"]
    return list(races.values())


def table(races):
    machines = {race["machine"] for race in races}
    if len(machines) != 1:
        raise ValueError(f"a table needs races from one machine, not from {sorted(machines)}")
    header = (
        "| work | workload | ours, ms | fastest peer | peer, ms | ratio | of the peer's memory |"
    )
    lines = [*machines, "", header, "|---|---|--:|---|--:|--:|--:|"]
    for race in races:
        ours, theirs = 1e3 * race["seconds"], 1e3 * race["peer_seconds"]
        cells = race["work"], race["workload"], f"{ours:.3f}", race["peer"], f"{theirs:.3f}"
        memory = "" if (share := race.get("memory_share")) is None else f"{share:.0%}"
        lines.append(f"| {' | '.join(cells)} | {theirs / ours:.2f} | {memory} |")
    return "\n".join(lines) + "\n"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="each --out")
    try:
        figures = table(read_races(parser.parse_args(arguments).folders))
    except (OSError, ValueError) as error:
        sys.exit(f"gpu_table: {error}")
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(_SECTION.sub(lambda ends: ends[1] + figures + ends[2], text), encoding="utf-8")


if __name__ == "__main__":
    main()
