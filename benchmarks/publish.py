"""Redraws the plot of docs/performance.md, and rewrites its marked tables, from a run's JSON.

The run must have test_aggregate.py, test_scatter.py, test_attention.py, test_fully_adjacent.py
and test_small_batch.py, with `--benchmark-json`.
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
SPARSE = ["molecules", "peptides", "citations", "hubs"]
ALL_PAIRS = ["molecules", "peptides-32", "cora"]
STOCK = ["GCNConv", "GATConv", "GINConv", "SAGEConv", "GraphConv", "GatedGraphConv"]

# For each table: its workloads, and for each race's work, what the row calls it and its peer.
TABLES = {
    "layers": (
        ALL_PAIRS,
        {
            **{f"FA {own} / n² edges": (f"FA `{own}`", "PyG, n² edges") for own in STOCK[:2]},
            **{f"FA {own} / sparse": (f"FA `{own}`", "PyG, sparse edges") for own in STOCK},
        },
    ),
    "edges": (
        SPARSE,
        {
            "aggregate forward": ("`aggregate`, forward", "`embedding_bag`"),
            "aggregate": ("`aggregate`", "`torch.sparse.mm`"),
            "aggregate, weighted": ("`aggregate` with weights", "PyG"),
            "aggregate, max": ("`aggregate`, maxima", "PyG"),
            "scatter_sum": ("`scatter_sum`, with its sort", "`index_add_`"),
            **{
                f"{score}_attention, edges": (f"`{score}_attention`", "PyG")
                for score in ("gat", "gatv2", "dot")
            },
            "Adjacency()": ("`Adjacency()`", "two `torch.sort` calls"),
        },
    ),
    "pairs": (
        ALL_PAIRS,
        {
            "gat_attention, all pairs": ("`gat_attention`", "padded dense torch"),
            "gatv2_attention, all pairs": ("`gatv2_attention`", "PyG, n² edges"),
            "dot_attention, all pairs": ("`dot_attention`", "torch's attention"),
            "dot_attention, width 64": ("`dot_attention`, wide heads", "torch's attention"),
        },
    ),
}
SMALL_BATCH = {
    "32 molecules of width 32, edges": ("`accelerate`, width 32", "PyG"),
    "32 molecules of width 128, edges": ("`accelerate`, width 128", "PyG"),
    "32 molecules of width 32, four layers": ("`accelerate`, four layers of width 32", "PyG"),
    "32 molecules of width 32, FA": ("FA, width 32", "PyG, n² edges"),
    "32 molecules of width 128, FA": ("FA, width 128", "PyG, n² edges"),
}
PANELS = {
    "Fully-adjacent layers": TABLES["layers"][1],
    "Ops over edges": TABLES["edges"][1],
    "Ops over all pairs": TABLES["pairs"][1],
    "A batch of 32 molecules: one dot for each kind of layer": SMALL_BATCH,
}
MARKERS = {"molecules": "o", "peptides": "s", "citations": "^", "cora": "v", "hubs": "D"}


def joined(paths):
    """Several runs as one, in which a later race replaces an earlier."""
    first, *_ = runs = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if run["machine_info"] != first["machine_info"]:
            raise ValueError(f"{path} and {paths[0]} differ in their machine_info.")
    return first | {"benchmarks": [own for run in runs for own in run["benchmarks"]]}


def races_of(run):
    """The CPU's races, by work and then by workload."""
    races = {}
    for race in (own["extra_info"] for own in run["benchmarks"]):
        if "ratio" in race and race["device"] == "cpu":
            races.setdefault(race["work"], {})[race["workload"]] = race
    if missing := [work for rows in PANELS.values() for work in rows if work not in races]:
        raise ValueError(f"the run lacks these races: {'; '.join(missing)}. See --help.")
    return races


def _ratio(value):
    text = f"{value:.{2 if value < 3 else 1 if value < 30 else 0}f}"
    return f"**{text}**" if value < 1 else text


def _cell(race):
    if race is None:
        return ""
    share = race["limit_share"]
    return _ratio(race["ratio"]) + ("" if share is None else f" ({share:.0%})")


def _markdown(columns, rows):
    head, *body = (f"| {' | '.join(row)} |" for row in [["ours", "peer", *columns], *rows])
    return "\n".join([head, "|---|---|" + "--:|" * len(columns), *body])


def _small_batch_row(races):
    ratios = {layer: race["ratio"] for layer, race in races.items()}
    slowest, mean = min(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    slower = f"{sum(ratio < 1 for ratio in ratios.values())} of {len(ratios)}"
    return _ratio(mean), f"{_ratio(ratios[slowest])}, `{slowest}`", slower


def blocks(run):
    """The text between each pair of markers."""
    races, machine = races_of(run), run["machine_info"]
    found = {
        "machine": (
            "The plot and the next four tables are from {data} graphs: {cpu}, "
            "{instruction_set}, {threads} threads, torch {torch}."
        ).format(**machine | {"cpu": machine["cpu"].get("brand_raw", "an unknown processor")}),
        "small batch": _markdown(
            ["mean", "lowest", "layers slower than PyG"],
            [[*names, *_small_batch_row(races[work])] for work, names in SMALL_BATCH.items()],
        ),
    }
    for name, (workloads, rows) in TABLES.items():
        cells = {work: [_cell(races[work].get(own)) for own in workloads] for work in rows}
        found[name] = _markdown(workloads, [[*rows[work], *cells[work]] for work in rows])
    return found


def rewritten(page, run):
    for name, text in blocks(run).items():
        block = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end {name} -->)", re.DOTALL)
        page, count = block.subn(lambda ends, text=text: f"{ends[1]}\n{text}\n\n{ends[2]}", page)
        if count != 1:
            raise ValueError(f"the page needs one pair of markers for '{name}', and has {count}.")
    return page


def plot(run):
    races, heights = races_of(run), list(map(len, PANELS.values()))
    figure, handles = Figure(figsize=(9, 8), layout="constrained"), {}
    panels = figure.subplots(len(PANELS), sharex=True, height_ratios=heights)
    for axes, (title, rows) in zip(panels, PANELS.items(), strict=True):
        for place, work in enumerate(rows):
            for workload, race in races[work].items():
                if (name := workload.removesuffix("-32")) in MARKERS:
                    style = f"C{list(MARKERS).index(name)}{MARKERS[name]}"
                    (handles[name],) = axes.plot(race["ratio"], place, style, alpha=0.8)
                else:
                    axes.plot(race["ratio"], place, "k.", alpha=0.4)
        labels = [" vs ".join(names).replace("`", "") for names in rows.values()]
        axes.set_yticks(range(len(rows)), labels, fontsize="small")
        axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
        axes.set_title(title, loc="left", fontsize="medium")
        axes.axvline(1, color="black", linewidth=1)
        axes.grid(alpha=0.3)
    panels[-1].xaxis.set_major_formatter("{x:,g}×")
    panels[-1].set_xlabel("the peer's time over ours: right of the line, we are faster")
    panels[1].legend(handles.values(), handles, fontsize="small", loc="center right")
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="what --benchmark-json wrote")
    parser.add_argument("--docs", type=Path, default=DOCS, metavar="DIR", help="default: docs/")
    options = parser.parse_args(arguments)
    page = options.docs / "performance.md"
    try:
        run = joined(options.json)
        text = rewritten(page.read_text(encoding="utf-8"), run)
        plot(run).savefig(options.docs / "ratios.png", dpi=110)
        page.write_text(text, encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"publish: {error}")


if __name__ == "__main__":
    main()
