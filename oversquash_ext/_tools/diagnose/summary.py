"""Says in words what the figures of a report mean. Its texts must be printable already."""

import math
import textwrap

from oversquash_ext._common import Record
from oversquash_ext._common.output import assumed
from oversquash_ext.diagnostics import leaf_share

# In the paper's Figure 3, every model fits trees of the first depth, and none those of the second.
_FITTED_DEPTH, _FAILED_DEPTH = 3, 5


def lines(report: Record) -> list[str]:
    paragraphs = [
        textwrap.fill(
            text,
            100,
            initial_indent=f"{title:13}",
            subsequent_indent=" " * 13,
            break_on_hyphens=False,
        )
        for title, text in sections(report).items()
    ]
    files = [f"Saved {' and '.join(report['files'])}"] if report["files"] else []
    return [*heading(report), *paragraphs, *files]


def heading(report: Record) -> list[str]:
    """What was read, and what was assumed."""
    keys = ("graphs", "nodes", "edges", "components", "isolated_nodes")
    words = {"edges": "directed edges"} if report["directed"] else {}
    counts = (_counted(report[key], words.get(key, key.replace("_", " "))) for key in keys)
    first = f"{report['name']}: {', '.join(counts)}."
    return [first, f"Read {report['read']}.", *assumed(report)]


def sections(report: Record) -> dict[str, str]:
    found = {"Reach": _reach(report), "Squashing": _squashing(report)}
    if report["left_out"]:
        found["Left out"] = (
            "The spectral gap, resistance, commute time and curvature exist only for undirected "
            "graphs. If your model passes messages both ways, give --direction undirected, or "
            "symmetrize=True in Python."
        )
    else:
        found |= {"Mixing": _mixing(report), "Bottlenecks": _bottlenecks(report)}
    found["Next"] = (
        "Structure shows a risk; it does harm only if the task needs distant nodes. "
        "`oversquash compare` and `ox.compare` test that."
    )
    return found


def _counted(count: int, plural: str) -> str:
    return f"{count:,} {plural[:-1] if count == 1 else plural}"


def _number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g}"


def _shown(estimate: Record, hop: int | None = None, scale: float = 1) -> str:
    value, error = estimate["value"], estimate["error"]
    if hop is not None:
        value, error = value[hop], error[hop]
    digits = 3
    if value > error > 0:  # As many as the error leaves certain.
        digits = min(max(int(math.log10(value / error)) + 1, 3), 6)
    return _number(scale * value, digits) + (f" ± {_number(scale * error, 2)}" if error > 0 else "")


def _reach(report: Record) -> str:
    layers, diameter, beyond = report["layers"], report["diameter"], report["under_reaching"]
    text = f"The diameter is {diameter['max']:,}"
    if report["graphs"] > 1:
        text = f"The mean diameter is {diameter['mean']:.1f}, and the largest {diameter['max']:,}"
    if diameter["error"] > 0:
        text += f", or {'each ' * (report['graphs'] > 1)}up to {diameter['error']:,} more"
    text += f". With {_counted(layers, 'layers')},"
    if beyond["value"][layers] == beyond["error"][layers] == 0:
        return f"{text} every node hears every other."
    pairs = "pairs cannot hear each other"
    if report["directed"]:
        pairs = "ordered pairs get no message from the first node to the second"
    text += f" {_shown(beyond, layers, 100)}% of {pairs}."
    return text + " That is under-reaching, which more width cannot mend." * (
        beyond["value"][layers] > 0
    )


def _squashing(report: Record) -> str:
    layers, shares = report["layers"], report["source_share"]
    hop = min(layers, len(shares["value"]) - 1)
    fitted, failed = map(leaf_share, (_FITTED_DEPTH, _FAILED_DEPTH))
    share, error = shares["value"][hop], shares["error"][hop]
    risks = dict.fromkeys(
        "low" if end >= fitted else "high" if end <= failed else "moderate"
        for end in (share + error, share - error)
    )
    return (
        f"Each node's vector sums up {_shown(report['receptive_field'], layers)} nodes. A source "
        f"{_counted(hop, 'hops')} away arrives with a weight of {_shown(shares, hop)}. All of Alon "
        f"& Yahav's models fitted trees whose leaves weigh {fitted:.2g}, and none at {failed:.2g}, "
        f"so the risk of over-squashing is {' to '.join(risks)} at this distance."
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
        names = " - ".join(name if name.isalnum() else f"'{name}'" for name in edge["nodes"])
        where = f" in graph {edge['graph']}" * (report["graphs"] > 1)
        return f"{names}{where} ({edge['curvature']:.2f})"

    curvature, edges = report["curvature"], "edges"
    if is_sampled := curvature["min_error"] > 0:
        edges = f"{curvature['measured_edges']:,} sampled edges"
    if not report["bottlenecks"]:
        return f"None of the {edges} has negative curvature, so no single edge stands out."
    share, worst = _shown(curvature["negative_share"], scale=100), report["bottlenecks"][:3]
    return (
        f"{share}% of the {edges} have negative curvature: few short detours share their load. "
        f"The worst{' of them' * is_sampled}: {', '.join(map(place, worst))}."
    )
