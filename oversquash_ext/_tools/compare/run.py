"""Trains every variant on each seed in turn, so that a run cut short still has whole pairs."""

import re
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError, check_range
from oversquash_ext._common.files import safe_name
from oversquash_ext._tools.compare import verdicts
from oversquash_ext._tools.compare.config import CompareConfig, label_of
from oversquash_ext._tools.compare.parcel import Parcel
from oversquash_ext._tools.compare.study import Study
from oversquash_ext.training import _shapes as shapes
from oversquash_ext.training._display import say
from oversquash_ext.training._folder import RESULT, stored_result
from oversquash_ext.training._loop import is_settled, settle, train
from oversquash_ext.training._run import departures, name_with_digest
from oversquash_ext.training._sweep import in_workers
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME, Settings

_TRAINING = "compare-training"
_SCORE = shapes.OrNull(shapes.Between(-1e300, 1e300))


@dataclass(frozen=True)
class CompareRun:
    study: Study
    workers: int = 1
    dask_address: str | None = None
    experiment: str = "compare"
    figures: ClassVar[shapes.Shape] = {
        "seeds": shapes.COUNT,
        "metric": str,
        "higher_is_better": bool,
        "assumptions": [str],
        "departures": [str],
    }

    def __post_init__(self) -> None:
        check_range("workers", self.workers, 1, 1024)

    @property
    def name(self) -> str:
        config = self.study.config
        changed = departures(asdict(config), asdict(CompareConfig()), free=["seed"])
        stem = f"compare-{safe_name(self.record['data']['name'])}-seed{config.seed}"
        return name_with_digest(stem, [*self.study.distinctions, *changed])

    @property
    def record(self) -> Record:
        return self.study.record

    def execute(self, folder: Path, settings: Settings) -> Record:
        study, identity = self.study, (folder, self.experiment, self.record)
        result = stored_result(*identity)
        if result is None or not is_settled(result, settings):
            variants = study.prepare(settings)  # A refusal leaves the folder as it was.
            result = settle(*identity, settings, _Trials(self, variants, folder, settings).run)
        key = f"test_{study.metric.name}"
        figures = dict.fromkeys([key, f"{key}_std", study.fit, "difference"], _SCORE)
        row = {
            "variant": shapes.one_of(study.config.variants),
            "runs": [{key: _SCORE}],
            "half_interval": shapes.OrNull(shapes.AMOUNT),
            "verdict": shapes.OrNull(str),
            f"{key}_without_repeats": shapes.IfPresent(_SCORE),
            "parameters": shapes.COUNT,
            **dict.fromkeys(study.measured, shapes.AMOUNT),
        }
        wanted = {"variants": [figures | row]}
        shapes.check_shape(folder / RESULT, result, wanted)
        for own in result["variants"]:
            if own["verdict"] == "within noise":  # As release 0.1.0 stored it.
                own["verdict"] = verdicts.UNCLEAR
        if "metric" not in result:  # That release counted no repeats.
            seeds = {"seeds": shapes.COUNT, "assumptions": [str]}
            shapes.check_shape(folder / RESULT, result, seeds)
            result["assumptions"] += study.splits.notes(result["seeds"])
        return result | _direction(study)


def _direction(study: Study) -> Record:
    return {"metric": study.metric.name, "higher_is_better": study.metric.higher_is_better}


def _place(folder: Path, variant: str, number: int) -> Path:
    if not re.fullmatch(r"[a-z0-9-]{1,60}", variant):
        variant = name_with_digest(safe_name(variant)[:40], [variant])
    return folder / f"seed-{number}" / variant


def _record(study: Study, variant: str, number: int) -> Record:
    return study.record | {"variant": variant, "number": number}


def _train(study: Study, folder: Path, variant: str, number: int, settings: Settings) -> Record:
    path, make_task = _place(folder, variant, number), partial(study.task, variant, number)
    return train(path, _TRAINING, _record(study, variant, number), settings, make_task)


def _train_in_worker(
    parcel: Parcel, folder: Path, variant: str, number: int, settings: Settings
) -> None:
    _train(parcel.opened(), folder, variant, number, settings)


def _placed(error: BaseException, training: str) -> BaseException:
    if isinstance(error, UserError):
        return UserError(f"{training}: {error}")
    error.add_note(f"In the training of {training}")
    return error


@dataclass
class _Trials:
    whole: CompareRun
    variants: list[str]
    folder: Path
    settings: Settings
    seconds: float = 0

    def run(self) -> Record:
        study, stopped = self.whole.study, "last seed"
        if self.whole.workers > 1 or self.whole.dask_address is not None:
            self._train_in_workers()
        seeds: list[dict[str, Record]] = []
        for number in range(study.config.seeds):
            if (found := self._run_seed(number)) is None:
                stopped = OUT_OF_TIME
                break
            seeds.append(found)
        rows = verdicts.summarise(seeds, study.metric, study.fit, study.design())
        costs = study.costs({row["variant"]: row["runs"] for row in rows}) if rows else {}
        return _direction(study) | {
            "variants": [row | costs[row["variant"]] for row in rows],
            "seeds": len(seeds),
            "assumptions": [*study.assumptions, *study.splits.notes(len(seeds))],
            "departures": [],
            "stopped": stopped,
            "seconds": self.seconds,
        }

    def _train_in_workers(self) -> None:
        """Fills the folders of the trainings, from which `_run_seed` then reads."""
        run, study, settings = self.whole, self.whole.study, replace(self.settings, quiet=True)
        waiting = []
        for number in range(study.config.seeds):
            for variant in self.variants:
                path = _place(self.folder, variant, number)
                result = stored_result(path, _TRAINING, _record(study, variant, number))
                if result is None or not is_settled(result, settings):
                    waiting.append((self.folder.absolute(), variant, number, settings))
        work, errors = partial(_train_in_worker, Parcel(study)), []
        with in_workers(work, waiting, run.workers, run.dask_address, self.settings) as ended:
            for (_, variant, number, _), future in ended:
                if (error := future.exception()) is None:
                    continue
                errors.append(_placed(error, f"seed {number}, {label_of(variant)}"))
                if not study.is_stored:  # What the others finished would be thrown away.
                    break
                say(f"seed {number}, {label_of(variant)} failed: {error}", self.settings)
        if errors:
            raise errors[0]

    def _run_seed(self, number: int) -> dict[str, Record] | None:
        """Each variant's figures, if there is time for all."""
        found, study = {}, self.whole.study
        key = f"test_{study.metric.name}"
        scores = [key, f"validation_{study.metric.name}", study.fit]
        optional = {f"{key}_without_repeats": _SCORE, "resampled": [_SCORE]}
        for variant in self.variants:
            result = _train(study, self.folder, variant, number, self.settings.after(self.seconds))
            self.seconds += result["seconds"]
            if result["stopped"] == OUT_OF_TIME:
                return None
            kept: Record = {"seconds": shapes.AMOUNT, "periods": shapes.COUNT}
            if result["stopped"] != DIVERGED:
                kept |= dict.fromkeys(scores, _SCORE) | {"best_epoch": shapes.COUNT}
                kept |= {name: optional[name] for name in optional if name in result}
            shapes.check_shape(_place(self.folder, variant, number) / RESULT, result, kept)
            found[variant] = own = dict.fromkeys([*scores, "best_epoch"])
            own |= {"epochs" if name == "periods" else name: result[name] for name in kept}
            count = len(self.variants)
            place = f"{number * count + len(found)} of {study.config.seeds * count}"
            score = verdicts.FAILED if own[key] is None else f"{own[key]:.4g}"
            say(f"{place}: seed {number}, {label_of(variant)}: {score}", self.settings)
        return found
