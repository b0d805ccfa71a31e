"""Table 3."""

from operator import itemgetter

from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments._relational.seeds import Seeds, by_configuration
from oversquash_ext.experiments._report import Section, Shapes, StoredRun, published_mean
from oversquash_ext.experiments.varmisuse._config import FA_KINDS
from oversquash_ext.experiments.varmisuse._published import ACCURACIES
from oversquash_ext.experiments.varmisuse._run import VarMisuseRun
from oversquash_ext.training._shapes import COUNT, one_of

_CONFIG = {
    "data": {"sha256": str, "generated": bool, "train": COUNT},
    "model": one_of(NAMES),
    "fa": one_of(FA_KINDS),
    "seed": int,
}
SHAPES: Shapes = {VarMisuseRun.experiment: (_CONFIG, VarMisuseRun.figures)}


def sections(runs: list[StoredRun]) -> list[Section]:
    table = [["data", "model", "FA", "projects", "ours", "each seed", "chance", "paper, on C#"]]
    table[0].append("without repeats")
    records = []
    for own in sorted(by_configuration(runs, "varmisuse"), key=_order):
        model, fa, data = itemgetter("model", "fa", "data")(own[0].config)
        source = "Python, not the paper's" if data["generated"] else f"{data['train']:,} graphs"
        published = ACCURACIES.get((model, fa), ("", ""))
        for split, paper in zip(("seen", "unseen"), published, strict=True):
            ours, chance = (
                Seeds(own, [run.result[f"{split}_{name}"] for run in own])
                for name in ("accuracy", "chance")
            )
            guess = "" if chance.mean is None else f"{100 * chance.mean:.1f}"
            table.append([source, NAMES[model], fa, split, *ours.cells(1, 100), guess, paper])
            new = Seeds(own, [run.result.get(f"{split}_accuracy_without_repeats") for run in own])
            table[-1].append(new.cell_without_repeats(split, 1, 100))
            mean = published_mean(paper)
            records.append(
                {"data": source, "model": model, "fa": fa, "projects": split}
                | ours.record("accuracy")
                | {"chance": chance.mean, "paper": mean and round(mean / 100, 3)}
                | new.record_without_repeats(split, "accuracy")
            )
    caption = (
        "Test accuracy in per cent: the mean ± the deviation over the seeds. A tie counts as wrong."
        " The paper has five seeds, and its FA is the star."
    )
    return [Section("table-3", "Table 3: VarMisuse", caption, table, records)] if records else []


def _order(runs: list[StoredRun]) -> tuple[str, int, int]:
    config = runs[0].config
    return config["data"]["sha256"], [*NAMES].index(config["model"]), FA_KINDS.index(config["fa"])
