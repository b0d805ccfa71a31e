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
from oversquash_ext._tools.compare.fingerprint import lasting_fingerprints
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
    seeds: int | Sequence[int] = 10,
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
    the epoch to test. What cannot work is a `ValueError`, before any training. Your graphs and
    the global random state are left as they were.

    Args:
        make_model: builds a fresh model, which takes a PyG `Batch` and returns [graphs, outputs]
            or [nodes, outputs].
        graphs: a PyG data set, a list of `Data`, one `Data`, or a dict of the data sets "train",
            "val" and "test". The labels are in `y`. A data set is read into memory once, so a
            random transform of its own is drawn once.
        loss: `loss(out, y)`, the mean over a batch. By default it suits the labels. It never gets
            a row without any label. If it does not mask other NaNs, it gets only the known
            entries, flattened.
        metric: `metric(out, y)` over a whole split on the CPU, or one of "accuracy",
            "average_precision", "roc_auc", "mae" and "rmse". By default it suits the labels. A
            function must mask the NaNs in rows that have some of their labels.
        higher_is_better: of a metric that is a function; by default True.
        variants: what to try beside the plain model: names, and `Variant`s of your own. By default
            "fa", "fa-beside", "virtual-node", "fosr" and "expander", where they apply.
        seeds: how many paired runs of each variant. Each takes the next fold, and the folds start
            again when they run out. `range(n)` means n.
        epochs: of every run.
        splits: a dict or tuple of training, validation and test numbers or masks, or a list of
            such folds. The keys are "train", "val" or "valid", and "test". They number the graphs,
            or the nodes if there is one graph; only folds of nodes may share what they test. By
            default the data's own, or else ten drawn folds.
        split_copies: let copies of a graph lie in different parts of a split.
        batch_size: in graphs.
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

    Returns:
        Each variant's scores, its difference from the plain model, and the verdict.

    Examples:
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import GCN
        >>> class Net(GCN):  # Predicts a number for each node.
        ...     def forward(self, batch):
        ...         return super().forward(batch.x, batch.edge_index)
        >>> ring = torch.stack([torch.arange(30), torch.arange(30).roll(1)])
        >>> graph = Data(torch.randn(30, 4), ring, y=torch.randn(30, 1))
        >>> briefly = {"seeds": 1, "epochs": 1, "quiet": True}
        >>> result = ox.compare(lambda: Net(4, 1, 2), graph, variants=["fa"], **briefly)
        >>> [(row["variant"], row["verdict"]) for row in result.to_dict()["variants"]]
        [('plain', None), ('fa', 'too few seeds')]
    """
    with _as_value_error(), _leaving_no_trace(device), ExitStack() as held:
        chosen = by_name(MODEL_DEFAULTS if variants is None else variants)
        check_choice("precision", precision, PRECISIONS)
        check_range("patience", 1 if patience is None else patience, 1)
        if dask is not None and out is None:
            raise UserError("dask needs out=, a folder that all its workers see")
        counts = {"seeds": _count(seeds), "epochs": epochs, "batch_size": batch_size}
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
            None if out is None else held.enter_context(lasting_fingerprints()),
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


def _count(seeds: int | Sequence[int]) -> int:
    if not isinstance(seeds, Sequence):
        return seeds
    if list(seeds) != list(range(len(seeds))):
        raise UserError(f"seeds are numbered from 0: pass seeds={len(seeds)}, and seed= for others")
    return len(seeds)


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
