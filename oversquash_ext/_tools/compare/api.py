"""`compare`, for the user's own model."""

import operator
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from oversquash_ext._common.devices import parse_device
from oversquash_ext._common.errors import UserError, check_choice, check_range
from oversquash_ext._tools.compare.config import MODEL_DEFAULTS, CompareConfig
from oversquash_ext._tools.compare.model_study import Examples, Models, ModelStudy
from oversquash_ext._tools.compare.objective import Goal
from oversquash_ext._tools.compare.result import Comparison, with_status
from oversquash_ext._tools.compare.run import CompareRun
from oversquash_ext._tools.compare.scoring import Recipe
from oversquash_ext._tools.compare.variants import Variant, by_name
from oversquash_ext.training._display import say
from oversquash_ext.training._run import execute
from oversquash_ext.training._task import PRECISIONS, Settings


def compare(
    make_model: Callable[[], Module],
    graphs: Any,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    metric: str | Callable[[Tensor, Tensor], float | Tensor] | None = None,
    higher_is_better: bool | None = None,
    variants: Sequence[str | Variant] | None = None,
    seeds: int = 10,
    epochs: int = 100,
    splits: Any = None,
    split_copies: bool = False,
    batch_size: int = 32,
    learning_rate: float = 1e-3,
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
    scheduler: Callable[[Any], Any] | None = None,
    patience: int | None = None,
    added_edges: int = 10,
    precision: str = "float32",
    seed: int = 0,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
    workers: int = 1,
    dask: str | None = None,
    quiet: bool = False,
) -> Comparison:
    """Trains your model with each remedy for over-squashing, and says which ones help.

    All variants of a seed share their split, first weights and batches. Validation data chooses
    the epoch to test. What cannot work is a `ValueError`, before any training.

    Args:
        make_model: builds a fresh model, which takes a PyG `Batch` and returns a row for each
            graph or for each node.
        graphs: a PyG data set, a list of `Data`, one `Data`, or a dict of the data sets "train",
            "val" and "test". The labels are in `y`.
        loss: `loss(out, y)`, the mean over a batch. By default it suits the labels.
        metric: `metric(out, y)` over a whole split, or one of "accuracy", "average_precision",
            "roc_auc", "mae" and "rmse". By default it suits the labels.
        higher_is_better: of a metric that is a function; by default True.
        variants: what to try beside the plain model: names, and `Variant`s of your own.
        seeds: how many paired runs of each variant. Each takes the next fold.
        splits: a dict or tuple of training, validation and test numbers or masks, or a list of
            such folds. By default the data's own, or else ten drawn folds.
        split_copies: let copies of a graph lie in different parts of a split.
        learning_rate: of Adam, unless `optimizer` is given.
        optimizer: builds an optimiser from the model's parameters.
        scheduler: builds a scheduler from the optimiser. It steps after each epoch.
        patience: stop a run after this many epochs without a better validation score.
        added_edges: in each graph, for FoSR and SDRF.
        precision: "bfloat16" or "float16" for mixed precision.
        seed: from which all else is drawn.
        out: a folder for checkpoints and results, from which the same call resumes. Without it,
            nothing is kept.
        device: by default, where `make_model` puts the weights.
        workers: how many local processes train side by side.
        dask: the address of a Dask scheduler, whose workers all see `out`.
        quiet: show no progress.
    """
    with _as_value_error(), _leaving_no_trace(device), ExitStack() as held:
        chosen = by_name(MODEL_DEFAULTS if variants is None else variants)
        check_choice("precision", precision, PRECISIONS)
        check_range("patience", 1 if patience is None else patience, 1)
        if dask is not None and out is None:
            raise UserError("dask needs out=, a folder that all its workers see")
        counts = {"seeds": seeds, "epochs": epochs, "batch_size": batch_size}
        counts |= {"added_edges": added_edges, "seed": seed}
        config = CompareConfig(
            variants=tuple(chosen),
            learning_rate=float(learning_rate),
            precision=precision,
            **{name: _whole(name, value) for name, value in counts.items()},
        )
        name = getattr(graphs, "name", None)
        study = ModelStudy(
            config,
            Models(make_model, chosen, are_defaults=variants is None),
            Examples(
                name if isinstance(name, str) else "Your data", graphs, splits, split_copies, []
            ),
            Goal(loss, metric, higher_is_better),
            Recipe(optimizer, scheduler, patience),
            None if device is None else str(parse_device(str(device))),
            is_stored=out is not None,
        )
        folder = held.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        settings = Settings(study.device, quiet=quiet)
        if out is None:
            say("nothing is kept; with out=, a run that is cut short can resume", settings)
        report = execute(
            CompareRun(study, workers, dask), Path(os.path.expanduser(folder)), settings
        )
    report |= {"files": [], "folder": None if out is None else report["folder"]}
    return Comparison(with_status(report))


def _whole(name: str, value: Any) -> Any:
    try:
        return operator.index(value)
    except TypeError:
        raise UserError(f"{name} must be a whole number, not {value!r:.60}") from None


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise ValueError(str(error).replace("--out", "out=")) from error.__cause__


@contextmanager
def _leaving_no_trace(device: object) -> Iterator[None]:
    """Puts back every global generator, and trains even within `no_grad`."""
    states = random.getstate(), np.random.get_state()
    has_cards = torch.cuda.is_initialized() or str(device).startswith("cuda")
    cards = range(torch.cuda.device_count() if has_cards else 0)
    try:
        with torch.random.fork_rng(cards), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
