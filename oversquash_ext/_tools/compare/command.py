"""Train one model with each remedy for over-squashing on your data, and say which ones help."""

import argparse
from pathlib import Path

from oversquash_ext._common import Record
from oversquash_ext._common.devices import parse_device
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import check_writable, write_files
from oversquash_ext._common.output import as_png, progress
from oversquash_ext._data.tu.download import locate
from oversquash_ext._tools.compare import text
from oversquash_ext._tools.compare.config import (
    BASE,
    GIN_DEFAULTS,
    MODEL_DEFAULTS,
    NAMES,
    CompareConfig,
)
from oversquash_ext._tools.compare.fingerprint import fingerprint
from oversquash_ext._tools.compare.gin_study import GraphSetStudy, TuStudy
from oversquash_ext._tools.compare.metrics import METRICS
from oversquash_ext._tools.compare.model_study import Examples, Models, ModelStudy
from oversquash_ext._tools.compare.objective import Goal
from oversquash_ext._tools.compare.plot import plot
from oversquash_ext._tools.compare.pyg_graphs import from_graph_set
from oversquash_ext._tools.compare.result import with_status
from oversquash_ext._tools.compare.run import CompareRun
from oversquash_ext._tools.compare.scoring import Recipe
from oversquash_ext._tools.compare.study import Study
from oversquash_ext._tools.compare.user_code import UserCode
from oversquash_ext._tools.compare.variants import by_name
from oversquash_ext.training import _command as training
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training import _tu_data as tu_data

_OPTIONS = {
    "seeds": "paired runs of each variant, each on the next fold",
    "epochs": "of every run",
    "layers": "of our plain GIN",
    "width": "of our plain GIN",
    "batch_size": "in graphs",
    "learning_rate": "of Adam",
    "added_edges": "in each graph, for FoSR and SDRF",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="FOLDER", help="a TU, OGB or molecule set, or a TU name")
    add("--split", metavar="NAME", help="a folder in an OGB set's split/, if it has several")
    add("--direction", choices=("directed", "undirected"), help="of an OGB set that leaves it open")
    tu_data.add_arguments(parser)
    add("--model", metavar="FILE:FUNCTION", help="builds your PyG model; default: our GIN")
    add("--loss", metavar="FILE:FUNCTION", help="default: by the labels")
    add("--metric", help=f"FILE:FUNCTION, or one of {', '.join(METRICS)}; default: by the labels")
    add("--lower-is-better", action="store_true", help="for a metric of your own")
    add("--variants", nargs="+", type=str.lower, choices=NAMES, help="beside plain; default: most")
    for name, meaning in _OPTIONS.items():
        default = getattr(CompareConfig, name)
        add(
            f"--{name.replace('_', '-')}", type=type(default), help=f"{meaning}; default: {default}"
        )
    add("--workers", type=int, default=1, help="local processes; default: 1")
    add("--dask", metavar="ADDRESS", help="a Dask scheduler, whose workers all see --out")
    training.add_arguments(parser, preset=None)


def run(options: argparse.Namespace) -> Record:
    if ranks.is_launched() and (options.workers > 1 or options.dask):
        raise UserError("use torchrun or workers, and not both")
    comparison = CompareRun(_study(options), options.workers, options.dask)
    report, files = training.run_once(comparison, options), []
    if report["variants"] and ranks.is_first():
        files = _write_plot(report)
    return with_status(report | {"files": files})


def _write_plot(report: Record) -> list[str]:
    """A plot that may not be replaced, such as an earlier release's, must not cost the result."""
    folder = Path(report["folder"])
    try:
        check_writable(folder, ["compare.png"], report["config"])
    except UserError as error:
        progress(f"drew no plot: {error}")
        return []
    return write_files(folder, {"compare.png": as_png(plot(report))}, report["config"])


def _study(options: argparse.Namespace) -> Study:
    from oversquash_ext._data import molecule_set, ogb  # Slow to import.
    from oversquash_ext._data.graph_set import read_graph_set

    given, code = training.given(options, CompareConfig), UserCode()
    wanted = {BASE, *(options.variants or (MODEL_DEFAULTS if options.model else GIN_DEFAULTS))}
    given["variants"] = tuple(name for name in NAMES if name in wanted)
    config, goal = CompareConfig(**given), _goal(options, code)
    if options.model is not None:
        if given.keys() & {"layers", "width"}:
            raise UserError("--layers and --width size our GIN, so leave them out with --model")
        make_model = code.function("--model", options.model)
        models = Models(make_model, by_name(config.variants), options.variants is None)
    path = locate(options.data, options.download)
    is_tu = not (ogb.raw_folder(path) or molecule_set.graphs_file(path))
    reading = {"direction": options.direction, "split": options.split}
    if is_tu and options.model is None and goal == Goal() and not any(reading.values()):
        return TuStudy(config, tu_data.open_dataset(options, config.seed)[1])
    found = read_graph_set(path, **reading)
    if found.y is None:
        raise UserError(f"{path} has no labels of graphs or nodes to train on")
    if options.model is None:
        return GraphSetStudy(config, found, goal, options.split_copies)
    graphs = from_graph_set(found)
    examples = Examples(found.name, graphs, found.splits, options.split_copies, found.notes)
    device = str(parse_device(options.device))
    return ModelStudy(config, models, examples, goal, Recipe(), device, fingerprint)


def _goal(options: argparse.Namespace, code: UserCode) -> Goal:
    loss, metric = options.loss and code.function("--loss", options.loss), options.metric
    if metric is not None:
        metric = code.function("--metric", metric) if ":" in metric else metric.lower()
    return Goal(loss, metric, False if options.lower_is_better else None)


def describe(report: Record) -> list[str]:
    plots = [f"The plot is {file}" for file in report["files"]]
    return [*text.lines(report), *plots, *training.describe_ending(report)]
