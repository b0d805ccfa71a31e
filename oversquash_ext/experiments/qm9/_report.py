"""Tables 1, 4, 5 and 6, and each variant's change from its base model."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from oversquash_ext._data.qm9.molecules import TARGETS
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments._relational.seeds import Seeds, by_configuration, key_without
from oversquash_ext.experiments._report import Cell, Section, Shapes, StoredRun, published_mean
from oversquash_ext.experiments.qm9._config import FRACTIONS, VARIANTS
from oversquash_ext.experiments.qm9._published import ERRORS, PARTIAL_FA_CHANGES
from oversquash_ext.experiments.qm9._run import QM9Run
from oversquash_ext.training._shapes import COUNT, one_of

_CONFIG = {
    "model": one_of(NAMES),
    "variant": one_of(VARIANTS),
    "targets": [one_of(TARGETS)],
    "divide_by_size": bool,
    "batch_nodes": COUNT,
    "seed": int,
}
SHAPES: Shapes = {QM9Run.experiment: (_CONFIG, QM9Run.figures)}
_TITLES = {
    1: "QM9 with R-GIN, R-GAT and GGNN",
    4: "QM9 with Edge-MLP, R-GCN and GNN-FiLM",
    5: "QM9, wider, deeper, and with FA in other layers",
    6: "QM9 with a share of the pairs",
}
_IDENTITY = ["model", "variant", "divided by size", "batch nodes"]


class _Row(NamedTuple):
    target: str
    ours: Seeds

    @property
    def table(self) -> int:
        variant = self.ours.config["variant"]
        if variant in ("base", "fa"):
            return 1 if self.ours.config["model"] in ("rgin", "rgat", "ggnn") else 4
        return 6 if variant in FRACTIONS else 5

    @property
    def identity(self) -> dict[str, Cell]:
        names = ("model", "variant", "divide_by_size", "batch_nodes")
        return {name: self.ours.config[name] for name in names}

    @property
    def identity_cells(self) -> list[str]:
        model, variant, divides, nodes = self.identity.values()
        return [NAMES[str(model)], str(variant), "yes" if divides else "no", f"{nodes:,}"]

    @property
    def is_published(self) -> bool:
        """The authors divide by the size with FA, and only then."""
        departures = self.ours.runs[0].result["departures"]
        return not any(departure.startswith("divide_by_size") for departure in departures)

    @property
    def paper(self) -> str:
        key = (self.ours.config["model"], self.ours.config["variant"], self.target)
        return ERRORS.get(key, "") if self.is_published else ""

    @property
    def is_base(self) -> bool:
        return self.ours.config["variant"] == "base" and self.is_published

    @property
    def family(self) -> tuple[str, str]:
        """What a variant has in common with its base."""
        free = ("variant", "divide_by_size", "batch_nodes")
        return key_without(self.ours.config, *free), self.target


def sections(runs: list[StoredRun]) -> list[Section]:
    rows = [
        _Row(target, Seeds(own, [(run.result["test_errors"] or {}).get(target) for run in own]))
        for own in by_configuration(runs, "qm9")
        for target in own[0].config["targets"]
    ]
    rows.sort(key=_order)
    pairs = [(row, _base_of(row, rows)) for row in rows]
    by_table = {number: [pair for pair in pairs if pair[0].table == number] for number in _TITLES}
    made = [_errors(number, own) for number, own in by_table.items() if own]
    compared = [(row, base) for row, base in pairs if base and _change(row, base) is not None]
    return [*made, _mean_changes(compared)] if compared else made


def _order(row: _Row) -> tuple[int, ...]:
    config = row.ours.config
    model, variant = [*NAMES].index(config["model"]), VARIANTS.index(config["variant"])
    return (
        model,
        TARGETS.index(row.target),
        variant,
        config["divide_by_size"],
        config["batch_nodes"],
    )


def _base_of(row: _Row, rows: list[_Row]) -> _Row | None:
    """The base model that is otherwise alike, with the same batches if there is such a one."""
    if row.is_base:
        return None
    alike = (other for other in rows if other.target == row.target and other.is_base)
    bases = [other for other in alike if other.family == row.family]
    same = [b for b in bases if b.ours.config["batch_nodes"] == row.ours.config["batch_nodes"]]
    return next(iter(same or bases[::-1]), None)


def _relative(error: float | None, base: float | None) -> float | None:
    return error / base - 1 if error is not None and base else None


def _change(row: _Row, base: _Row | None) -> float | None:
    return _relative(row.ours.mean, base.ours.mean if base else None)


def _paper_change(row: _Row) -> float | None:
    base = ERRORS[row.ours.config["model"], "base", row.target]
    return None if row.is_base else _relative(published_mean(row.paper), published_mean(base))


def _per_cent(change: float | None) -> str:
    return "" if change is None else f"{change:+.1%}"


def _errors(number: int, pairs: list[tuple[_Row, _Row | None]]) -> Section:
    table = [["target", *_IDENTITY, "ours", "each seed", "change", "paper", "paper's change"]]
    table[0].append("without repeats")
    records = []
    for row, base in pairs:
        change, published = _change(row, base), _paper_change(row)
        ours = [*row.ours.cells(2), _per_cent(change)]
        table.append([row.target, *row.identity_cells, *ours, row.paper, _per_cent(published)])
        errors = (run.result.get("test_errors_without_repeats") or {} for run in row.ours.runs)
        new = Seeds(row.ours.runs, [own.get(row.target) for own in errors])
        table[-1].append(new.cell_without_repeats("test", 2))
        records.append(
            {"target": row.target}
            | row.identity
            | row.ours.record("test_error")
            | {"change": change, "paper": published_mean(row.paper), "paper_change": published}
            | new.record_without_repeats("test", "test_error")
        )
    caption = (
        "Test error in multiples of chemical accuracy: the mean ± the deviation over the seeds. "
        "The paper has five seeds. A change is from the base model without the division."
    )
    return Section(f"table-{number}", f"Table {number}: {_TITLES[number]}", caption, table, records)


def _mean_changes(pairs: list[tuple[_Row, _Row]]) -> Section:
    groups = defaultdict(list)
    for row, base in pairs:
        config = row.ours.config
        groups[key_without(config, "targets"), len(config["targets"])].append((row, base))
    table, records = [[*_IDENTITY, "targets", "ours", "paper"]], []
    for own in groups.values():
        first, published = own[0][0], [_paper_change(row) for row, _ in own]
        ours = statistics.fmean(_change(*pair) or 0.0 for pair in own)
        paper = None if None in published else statistics.fmean(p or 0.0 for p in published)
        key = (first.ours.config["model"], first.ours.config["variant"])
        if key in PARTIAL_FA_CHANGES and first.is_published and len(own) == len(TARGETS):
            paper = PARTIAL_FA_CHANGES[key] / 100
        marks = "".join(sorted({mark for pair in own for row in pair for mark in row.ours.marks}))
        count = f"{len(own)} of {len(TARGETS)}"
        table.append([*first.identity_cells, count, _per_cent(ours) + marks, _per_cent(paper)])
        records.append(
            first.identity | {"targets": len(own), "change": ours, "paper": paper, "marks": marks}
        )
    caption = (
        "The mean over the targets of the change in error. The paper's is over the same targets; "
        "for a share of the pairs it is known only over all 13."
    )
    return Section("qm9-changes", "QM9: the change from the base model", caption, table, records)
