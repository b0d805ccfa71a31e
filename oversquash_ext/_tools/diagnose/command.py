"""Measure how much the structure of your graphs squashes information, and show where."""

import argparse
import os
import textwrap
from pathlib import Path

import oversquash_ext as ox
from oversquash_ext._common import Record
from oversquash_ext._common.errors import check_range
from oversquash_ext._common.files import check_writable, safe_name, write_files
from oversquash_ext._common.output import as_png, assumed, progress
from oversquash_ext._tools.diagnose.source import ReadOptions, add_reading_arguments, read_source

MAX_LAYERS = 32
# In the paper's Figure 3, every model fits trees of the first depth, and none those of the second.
_FITTED_DEPTH, _FAILED_DEPTH = 3, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a graph file, or a TU, OGB or molecule data set")
    add("--layers", type=int, default=4, metavar="K", help="of your model; default: 4")
    add("--out", type=Path, metavar="DIR", help="default: a folder in oversquash-diagnose/")
    add("--seed", type=int, default=0, help="for the samples taken of large graphs")
    add_reading_arguments(parser)


def run(options: argparse.Namespace) -> Record:
    # Slow to import.
    from oversquash_ext._tools.diagnose import plots
    from oversquash_ext._tools.diagnose.survey import survey

    check_range("--layers", options.layers, 1, MAX_LAYERS)
    source = read_source(
        Path(os.path.expanduser(options.path)), ReadOptions.from_arguments(options)
    )
    stem = f"{safe_name(source.name)}-layers{options.layers}"
    out = options.out or Path("oversquash-diagnose", stem)
    identity = (os.path.realpath(os.path.expanduser(options.path)), options.layers)
    check_writable(out, ["overview.png", "bottlenecks.png"], identity)
    found = survey(source, options.layers, options.seed, progress)
    pictures = {
        "overview.png": as_png(plots.overview(source, found, options.layers)),
        "bottlenecks.png": as_png(plots.bottlenecks(source, found)),
    }
    return (
        {"ok": True, "name": source.name, "read": source.description, "layers": options.layers}
        | found.figures
        | {"assumptions": source.assumptions, "files": write_files(out, pictures, identity)}
    )


def describe(report: Record) -> list[str]:
    keys = ("graphs", "nodes", "edges", "components", "isolated_nodes")
    counts = (_counted(report[key], key.replace("_", " ")) for key in keys)
    sections = {
        "Reach": _reach(report),
        "Squashing": _squashing(report),
        "Mixing": _mixing(report),
        "Bottlenecks": _bottlenecks(report),
        "Next": "Structure shows a risk; it does harm only if the task needs distant nodes. "
        "`oversquash compare` tests that on TU data.",
    }
    return [
        f"{report['name']}: {', '.join(counts)}.",
        f"Read {report['read']}.",
        *assumed(report),
        *(
            textwrap.fill(text, 100, initial_indent=f"{title:13}", subsequent_indent=" " * 13)
            for title, text in sections.items()
        ),
        f"The plots are {' and '.join(report['files'])}",
    ]


def _counted(count: int, plural: str) -> str:
    return f"{count:,} {plural[:-1] if count == 1 else plural}"


def _number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def _shown(estimate: Record, hop: int | None = None, scale: float = 1) -> str:
    value, error = estimate["value"], estimate["error"]
    if hop is not None:
        value, error = value[hop], error[hop]
    return _number(scale * value) + (f" ± {_number(scale * error, 2)}" if error > 0 else "")


def _reach(report: Record) -> str:
    layers, diameter = report["layers"], report["diameter"]
    text = f"The diameter is {diameter['max']:,}"
    if report["graphs"] > 1:
        text = f"The mean diameter is {diameter['mean']:.1f}, and the largest {diameter['max']:,}"
    text += f", or up to {diameter['error']:,} more" * (diameter["error"] > 0)
    text += f". With {_counted(layers, 'layers')},"
    if report["under_reaching"]["value"][layers] == 0 and diameter["max"] <= layers:
        return f"{text} every node hears every other."
    return (
        f"{text} {_shown(report['under_reaching'], layers, 100)}% of pairs cannot hear each other. "
        "That is under-reaching, which more width cannot mend."
    )


def _squashing(report: Record) -> str:
    layers, shares = report["layers"], report["source_share"]
    hop = min(layers, len(shares["value"]) - 1)
    fitted, failed = map(ox.diagnostics.leaf_share, (_FITTED_DEPTH, _FAILED_DEPTH))
    share = shares["value"][hop]
    risk = "low" if share >= fitted else "high" if share <= failed else "moderate"
    return (
        f"Each node's vector sums up {_shown(report['receptive_field'], layers)} nodes. A source "
        f"{_counted(hop, 'hops')} away arrives with a weight of {_shown(shares, hop)}. All of Alon "
        f"& Yahav's models fitted trees whose leaves weigh {fitted:.2g}, and none at {failed:.2g}, "
        f"so the risk of over-squashing is {risk} at this distance."
    )


def _mixing(report: Record) -> str:
    gap = {"value": report["spectral_gap"]["median"], "error": report["spectral_gap"]["error"]}
    which = "median spectral gap" if report["graphs"] > 1 else "spectral gap"
    which += " of the largest component" * (report["components"] > report["graphs"])
    hops = _counted(round(1 / min(gap["value"], 1)), "hops")
    return (
        f"The {which} is {_shown(gap)}, so a signal needs about {hops} to spread evenly. Between "
        f"two nodes, the mean resistance is {_shown(report['effective_resistance'])}, and a random "
        f"walk there and back takes {_shown(report['commute_time'])} steps. The higher these two, "
        "the less the nodes affect each other."
    )


def _bottlenecks(report: Record) -> str:
    def place(edge: Record) -> str:
        names = " - ".join(name if name.isalnum() else repr(name) for name in edge["nodes"])
        where = f" in graph {edge['graph']}" * (report["graphs"] > 1)
        return f"{names}{where} ({edge['curvature']:.2f})"

    curvature, edges = report["curvature"], "edges"
    if curvature["measured_edges"] < report["edges"]:
        edges = f"{curvature['measured_edges']:,} sampled edges"
    if not report["bottlenecks"]:
        return f"None of the {edges} has negative curvature, so no single edge stands out."
    share, worst = _shown(curvature["negative_share"], scale=100), report["bottlenecks"][:3]
    return (
        f"{share}% of the {edges} have negative curvature: few short detours share their load. "
        f"The worst: {', '.join(map(place, worst))}."
    )
