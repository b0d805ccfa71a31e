"""A comparison's report as a table and a few sentences."""

from oversquash_ext._common import Record
from oversquash_ext._common.output import assumed, table
from oversquash_ext._tools.compare import verdicts
from oversquash_ext._tools.compare.config import label_of
from oversquash_ext._tools.compare.metrics import FRACTIONS

_COSTS = {
    "step_seconds": ("ms", 1e3, ".1f"),
    "peak_bytes": ("MB", 1e-6, ".1f"),
    "epoch_seconds": ("s/epoch", 1, ".3g"),
}


def lines(report: Record) -> list[str]:
    middle = [table(cells(report))] if report["variants"] else []
    return [*opening(report), *middle, *closing(report)]


def metric_words(report: Record) -> str:
    name = {"mae": "MAE", "rmse": "RMSE", "roc_auc": "ROC-AUC"}.get(report["metric"])
    name = name or report["metric"].replace("_", " ")
    direction = "higher" if report["higher_is_better"] else "lower"
    return f"{name}{' in %' * (scale_of(report) > 1)}, {direction} is better"


def scale_of(report: Record) -> int:
    return 100 if report["metric"] in FRACTIONS else 1


def opening(report: Record) -> list[str]:
    config, data = report["config"], report["config"]["data"]
    task = f"{data['classes']} classes" if "classes" in data else f"labels on {data['labels']}"
    return [
        f"{data['name']}: {data['graphs']:,} graph{'s' * (data['graphs'] > 1)}, {task}. "
        f"{report['seeds']} of {config['seeds']} paired seeds, {config['epochs']} epochs each.",
        *assumed(report),
    ]


def cells(report: Record) -> list[list[str]]:
    """The header, and a row for each variant."""
    key, rows, is_percent = f"test_{report['metric']}", report["variants"], scale_of(report) > 1

    def shown(value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        return f"{100 * value:{sign}.1f}" if is_percent else f"{value:{sign}.4g}"

    def spread(mean: float | None, width: float | None, sign: str = "") -> str:
        return shown(mean, sign) + ("" if width is None else f" ± {shown(width):>4}")

    columns = {"": [label_of(row["variant"]) for row in rows]}
    columns["test" + " %" * is_percent] = [spread(row[key], row[f"{key}_std"]) for row in rows]
    if any(f"{key}_without_repeats" in row for row in rows):
        columns["no repeats"] = [shown(row.get(f"{key}_without_repeats")) for row in rows]
    columns["over plain"] = [spread(row["difference"], row["half_interval"], "+") for row in rows]
    columns["verdict"] = [row["verdict"] or "" for row in rows]
    if "classes" in report["config"]["data"]:
        columns["train %"] = [shown(row["train_accuracy"]) for row in rows]
    else:
        losses = (row["train_loss"] for row in rows)
        columns["train loss"] = ["" if loss is None else f"{loss:.4g}" for loss in losses]
    columns["weights"] = [f"{row['parameters']:,}" for row in rows]
    for name, (title, scale, style) in _COSTS.items():
        if all(type(row.get(name)) in (int, float) for row in rows):
            columns[title] = [f"{scale * row[name]:{style}}" for row in rows]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def closing(report: Record) -> list[str]:
    if not (rows := report["variants"]):
        return ["No seed is finished."]
    found = [
        f"test: {metric_words(report)}; mean ± deviation.",
        "over plain: mean ± 95% interval, which holds for all at once.",
    ]
    if "step_seconds" in rows[0]:
        found.append("ms and MB: the time and the peak tensor memory of one training step.")
    return [*found, *divergences(report), *_conclusion(rows)]


def divergences(report: Record) -> list[str]:
    key, found = f"test_{report['metric']}", []
    for row in report["variants"]:
        if seeds := [str(number) for number, run in enumerate(row["runs"]) if run[key] is None]:
            found.append(
                f"{label_of(row['variant'])} diverged: its loss or score is not finite with "
                f"seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}."
            )
    return found


def _conclusion(rows: list[Record]) -> list[str]:
    def named(verdict: str) -> str:
        return ", ".join(label_of(row["variant"]) for row in rows if row["verdict"] == verdict)

    if named(verdicts.TOO_FEW) or len(rows) == 1:
        return [f"A verdict needs {verdicts.LEAST_SEEDS} seeds, and a variant beside plain."]
    found = [
        f"{verdict.capitalize()} than plain: {named(verdict)}."
        for verdict in (verdicts.BETTER, verdicts.WORSE)
        if named(verdict)
    ]
    if named(verdicts.UNCLEAR) and (found or named(verdicts.FAILED)):
        found.append("The other differences are within noise.")
    elif named(verdicts.UNCLEAR):
        found.append(
            "All differences are within noise. A gain smaller than its ± may still be real."
        )
    return [" ".join(found)] if found else []
