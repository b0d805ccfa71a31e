"""The flags that `qm9` and `varmisuse` share."""

import argparse

from oversquash_ext.experiments._relational.config import NAMES, OPTIMIZERS
from oversquash_ext.ops._film_sum import ACTIVATIONS


def add_arguments(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    parser.add_argument("--model", type=str.lower, choices=NAMES, help="default: rgcn")
    group = parser.add_argument_group("values to change in the preset")
    add = group.add_argument
    add("--layers", type=int)
    add("--width", type=int)
    add("--activation", type=str.lower, choices=ACTIVATIONS)
    add("--dropout", type=float)
    add("--residual-every", type=int, metavar="LAYERS", help="average with an earlier state")
    add("--dense-every", type=int, metavar="LAYERS", help="one always follows the first layer")
    add("--layer-norm", action=argparse.BooleanOptionalAction, help="between the layers")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS)
    add("--learning-rate", type=float)
    add("--batch-nodes", type=int, metavar="NODES", help="a batch stays below so many")
    add("--epochs", type=int)
    add("--patience", type=int, metavar="EPOCHS", help="epochs without a gain")
    add("--max-train", type=int, metavar="GRAPHS", help="train on a fixed random subset")
    add("--max-held-out", type=int, metavar="GRAPHS", help="likewise, for each other split")
    return group
