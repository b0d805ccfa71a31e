"""Races stock PyG models with FA against explicit edges, then trains with and without FA."""

import argparse
import importlib.util
from pathlib import Path

import torch

from oversquash_ext import _native
from oversquash_ext._common import Record
from oversquash_ext._common.devices import available_devices, parse_device
from oversquash_ext._common.errors import UserError
from oversquash_ext._tools.demo import race, trees

_SIZES = [16, 64, 512, 4096, 65536]
_MAX_NODES = 500_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N; by default a GPU, if there are kernels for one")
    sizes = f"nodes in each graph; default: {' '.join(map(str, _SIZES))}"
    add("--sizes", type=int, nargs="+", default=_SIZES, metavar="N", help=sizes)
    add("--epochs", type=int, default=14, help="for each model; 0 skips training; default: 14")
    add("--seed", type=int, default=0, help="of the training run; default: 0")
    add("--out", type=Path, default="oversquash-demo", metavar="DIR", help="default: %(default)s")


def run(options: argparse.Namespace) -> Record:
    if importlib.util.find_spec("torch_geometric") is None:
        raise UserError("the demo changes a PyG model. Install PyG: pip install torch-geometric")
    if not all(1 <= size <= _MAX_NODES for size in options.sizes):
        raise UserError(f"--sizes must lie between 1 and {_MAX_NODES:,}")
    if options.epochs < 0:
        raise UserError(f"--epochs must be 0 or more, not {options.epochs}")
    if not 0 <= options.seed < 2**32:
        raise UserError(f"--seed must lie between 0 and {2**32 - 1}")
    device = parse_device(options.device) if options.device else _fastest_device()
    if options.epochs > 0:
        trees.check_folder(options.epochs, options.seed, options.out)

    report = {"device": str(device), **race.run(options.sizes, device), "training": None}
    if options.epochs > 0:
        report["training"] = trees.run(options.epochs, options.seed, options.out, device)
    return report


def _fastest_device() -> torch.device:
    cpu, *cards = available_devices()
    return cards[0] if cards and _native.has_kernels(cards[0]) else cpu


def describe(report: Record) -> list[str]:
    training = report["training"]
    return race.describe(report) + ([] if training is None else ["", *trees.describe(training)])
