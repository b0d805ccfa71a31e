"""The table of a report that lists the runs of `compare`."""

from oversquash_ext._common import Record
from oversquash_ext.experiments._report import Cell, Section, Shapes, StoredRun
from oversquash_ext.training import _shapes as shapes

_SCORE = shapes.Between(-1e300, 1e300)
_FIGURES = {
    "seeds": shapes.COUNT,
    "metric": shapes.IfPresent(str),
    "higher_is_better": shapes.IfPresent(bool),
    "departures": [str],
}


def _metric(result: Record) -> str:
    return result.get("metric") or "accuracy"  # The first release had no other.


def _figures(result: Record) -> shapes.Shape:
    key = f"test_{_metric(result)}"
    row = {
        "variant": str,
        "verdict": shapes.OrNull(str),
        "runs": [{key: shapes.OrNull(_SCORE)}],
        f"{key}_without_repeats": shapes.IfPresent(_SCORE),
        **dict.fromkeys([key, f"{key}_std", "difference", "half_interval"], shapes.OrNull(_SCORE)),
    }
    return _FIGURES | {"variants": [row]}


SHAPES: Shapes = {"compare": ({"data": {"name": str}}, _figures)}


def sections(runs: list[StoredRun]) -> list[Section]:
    header = ["run", "data", "metric", "variant", "test", "each seed", "over plain", "verdict"]
    table, records = [[*header, "without repeats"]], []
    for run in (run for run in runs if run.experiment == "compare"):
        name, metric = run.config["data"]["name"], _metric(run.result)
        key, is_higher = f"test_{metric}", run.result.get("higher_is_better") is not False
        for row in run.result["variants"]:
            each = ", ".join(_spread(seed[key]) or "none" for seed in row["runs"])
            new = row.get(f"{key}_without_repeats")
            table.append(
                [
                    run.name,
                    name,
                    f"{metric} {'↑' if is_higher else '↓'}",
                    row["variant"],
                    _spread(row[key], row[f"{key}_std"]) + run.marks,
                    each,
                    _spread(row["difference"], row["half_interval"], "+"),
                    row["verdict"] or "",
                    _spread(new) if "metric" in run.result else "not counted",
                ]
            )
            record: dict[str, Cell] = {"run": run.name, "data": name, "metric": metric}
            record |= {"higher_is_better": is_higher, "seeds": run.result["seeds"]}
            record |= {"variant": row["variant"], "test": row[key], "test_std": row[f"{key}_std"]}
            record |= {own: row[own] for own in ("difference", "half_interval", "verdict")}
            records.append(record | {"test_without_repeats": new, "marks": run.marks})
    caption = (
        "The test score is the mean ± the deviation over paired seeds, and the difference from "
        "plain the mean ± its 95% interval. The arrow points to the better scores."
    )
    return [Section("compare", "Remedies compared", caption, table, records)] if records else []


def _spread(mean: float | None, width: float | None = None, sign: str = "") -> str:
    if mean is None:
        return ""
    return f"{mean:{sign}.4g}" + ("" if width is None else f" ± {width:.2g}")
