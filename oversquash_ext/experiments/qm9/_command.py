"""Predict properties of the molecules of QM9 with a relational network."""

import argparse
from pathlib import Path

import torch

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.output import table
from oversquash_ext._data.qm9.download import locate
from oversquash_ext._data.qm9.files import load_molecules
from oversquash_ext._data.qm9.molecules import TARGETS
from oversquash_ext.experiments._relational import flags
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments.qm9._config import SCHEDULES, VARIANTS, WITH_FA, QM9Config, preset
from oversquash_ext.experiments.qm9._published import ERRORS
from oversquash_ext.experiments.qm9._run import QM9Run, summarise
from oversquash_ext.training import _command as training
from oversquash_ext.training._run import Run

_EVERY_RUN = [f"target={','.join(TARGETS)}", "seed=1,2,3,4,5"]
TABLES = {
    1: ["model=rgin,rgat,ggnn", "fa=false,true", *_EVERY_RUN],
    4: ["model=mlp0,rgcn,film", "fa=false,true", *_EVERY_RUN],
    5: ["ablation=base,double-width,ten-layers,all-fa,two-fa,penultimate-fa", *_EVERY_RUN],
    6: ["ablation=base,fa-25,fa-50,fa-75,fa", *_EVERY_RUN],
}


def _spelled(name: str) -> str:
    return {target.lower(): target for target in TARGETS}.get(name.lower(), name.lower())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--data", type=Path, metavar="FOLDER", help="default: download Brockschmidt's files")
    add(
        "--target",
        nargs="+",
        type=_spelled,
        choices=[*TARGETS, "all"],
        help="several are learnt together; default: U0",
    )
    add("--fa", action=switch, help="make the last layer fully adjacent")
    add("--ablation", type=str.lower, choices=VARIANTS)
    add(
        "--divide-by-size",
        action=switch,
        help="divide the final states by the molecule's size; default: with FA only",
    )
    add(
        "--coverage",
        action="store_true",
        help="do not train: print the share of molecules whose diameter each depth covers",
    )
    flags.add_arguments(parser).add_argument(
        "--schedule",
        type=str.lower,
        choices=SCHEDULES,
        help="keep the learning rate (the default), or lower it to 0 at --epochs",
    )
    training.add_arguments(parser, preset="quick")


def configure(options: argparse.Namespace) -> Run:
    if options.coverage:
        raise UserError("--coverage trains nothing, so it has no place in a sweep")
    variant = options.ablation or ("fa" if options.fa else "base")
    if options.fa and variant not in WITH_FA:
        raise UserError(f"--ablation {variant} has no FA. With --fa, use --layers and --width")
    if options.fa is False and variant in WITH_FA:
        raise UserError(f"--ablation {variant} has FA, so leave out --no-fa")
    if variant == "ten-layers" and options.layers is not None:
        raise UserError("--ablation ten-layers chooses the depth, so leave out --layers")
    wanted = options.target or ["U0"]
    targets = tuple(target for target in TARGETS if target in wanted or "all" in wanted)
    given = {"model": "rgcn"} | training.given(options, QM9Config)
    config = preset(options.preset, variant=variant, targets=targets, **given)
    files = locate(options.data)
    return QM9Run(config, files, summarise(files))


def run(options: argparse.Namespace) -> Record:
    if options.coverage:
        return _coverage(options.data)
    return training.run_once(configure(options), options)


def describe(report: Record) -> list[str]:
    if "covered" in report:
        return _describe_coverage(report)
    config = report["config"]
    lines = [f"{NAMES[config['model']]}, {config['variant']}, seed {config['seed']}"]
    if report["test_errors"] is None:
        lines.append("No epoch is finished.")
    else:
        rows = [
            [target, f"{error:.2f}", ERRORS.get((config["model"], config["variant"], target), "")]
            for target, error in report["test_errors"].items()
        ]
        lines += [
            table([["target", "test error", "paper"], *rows]),
            f"In multiples of chemical accuracy, at epoch {report['best_epoch']} of "
            f"{report['periods']}.",
            *training.describe_repeats(
                "test", report.get("test_repeats"), report.get("test_error_without_repeats"), 2
            ),
        ]
    lines.append(
        f"{report['depth']} layers cover the diameter of {report['diameter_coverage']:.1%} of the "
        "test molecules."
    )
    return [*lines, *training.describe_ending(report)]


def _coverage(data: Path | None) -> Record:
    """The share of molecules in which so many layers let each atom hear every other."""
    splits = [load_molecules(path) for path in locate(data).values()]
    diameters = torch.cat([molecules.diameters() for molecules in splits]).double()
    finite = diameters[diameters.isfinite()]
    has_any = len(finite) > 0
    return {
        "ok": True,
        "molecules": len(diameters),
        "disconnected": len(diameters) - len(finite),
        "mean_diameter": finite.mean().item() if has_any else None,
        "diameter_std": finite.std(correction=0).item() if has_any else None,
        "covered": [
            {"depth": depth, "share": (diameters <= depth).double().mean().item()}
            for depth in range(1, int(finite.max()) + 1 if has_any else 1)
        ],
    }


def _describe_coverage(report: Record) -> list[str]:
    rows = [[str(row["depth"]), f"{row['share']:.2%}"] for row in report["covered"]]
    lines = [f"{report['molecules']:,} molecules, {report['disconnected']:,} in several pieces"]
    if report["mean_diameter"] is not None:
        lines.append(f"diameter {report['mean_diameter']:.2f} ± {report['diameter_std']:.2f}")
    return [*lines, table([["layers", "molecules covered"], *rows])]
