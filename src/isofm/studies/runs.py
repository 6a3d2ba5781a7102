"""The runs of a study: training them, reading their history, and grouping them by their settings."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from isofm.metrics.score import Score
from isofm.model.file import read_model
from isofm.model.generator import Generator
from isofm.model.run_directory import RunDirectory, read_unfinished_fraction
from isofm.studies.formatting import format_label, format_source_name
from isofm.training.api import plan, train
from isofm.training.config import BUDGETS, READER_SETTINGS, RUNTIME_SETTINGS, load_config, merge_configs
from isofm.utils.errors import IsofmError, format_parameter, log


@dataclass(frozen=True)
class ValidationRecord:
    """A score that was logged during training."""

    update: int
    epoch: float
    seconds: float
    score: Score


class Run:
    """A run that has saved a model in the directory `path`. An unfinished extension of it is ignored."""

    def __init__(self, path: Path) -> None:
        self.directory = RunDirectory(path)
        self.directory.check_complete()
        self.path = self.directory.path
        self._last_finished = self.directory.read_progress().get("last_finished")
        budget = json.loads(self._last_finished["budget"]) if self._last_finished else {}
        self.config = load_config(**merge_configs(self.directory.read_settings(), budget))
        self.is_finished = read_unfinished_fraction(self.directory.model_path) is None
        self.source = self.directory.read_source()

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        records, finished = self.directory.read_metrics(), self._last_finished
        return [record for record in records if not finished or record["update"] <= finished["update"]]

    @property
    def update_count(self) -> int:
        return int(max((record["update"] for record in self.metrics), default=0))

    @property
    def seconds(self) -> float:
        return float(max((record["seconds"] for record in self.metrics), default=0))

    def get_validation_history(self, steps: int) -> list[ValidationRecord]:
        """One record for each validation, in order, at the most steps up to `steps` and the best guidance.

        A two-stage run has none from pretraining, when its flow is scored at many more steps.
        """
        records = [
            ValidationRecord(record["update"], record["epoch"], record["seconds"], Score(**record["score"]))
            for record in self.metrics
            if "score" in record
        ]
        records = [record for record in records if record.score.steps_taken <= steps]
        records.sort(key=lambda record: (record.update, record.score.steps_taken, -record.score.distance))
        return list({record.update: record for record in records}.values())

    def get_settings(self) -> dict[str, Any]:
        """The settings that tell runs apart. Condition images count by name, wherever they are stored."""
        names = tuple(Path(path).name for path in self.config.condition_images)
        return self.config.model_dump(exclude={"seed", *RUNTIME_SETTINGS}) | {"condition_images": names}

    def load_generator(self, device: str | None = None) -> Generator:
        return Generator(read_model(self.directory.model_path), device)


Variants = Mapping[str, Sequence[Run]]
"""Runs by label. Those of one label differ only in their seed."""


def train_run(data: Any, path: Path, settings: Mapping[str, Any], overwrite: bool = False) -> Run:
    """Start or resume the run in the directory `path`, and return it finished.

    With `overwrite`, a run that these settings cannot resume is replaced.
    """
    _warm_up_torch()
    train(data, path, overwrite=overwrite and not _can_resume(data, path, settings), **settings)
    run = Run(path)
    if any(settings.get(name) not in (None, getattr(run.config, name)) for name in BUDGETS):
        if not overwrite:
            raise IsofmError(
                f"{path} was trained with a larger budget, so it is not comparable. Repeat that budget, "
                f"choose a new {format_parameter('out')}, or pass {format_parameter('overwrite', True)}."
            )
        train(data, path, overwrite=True, **settings)
        run = Run(path)
    return run


def _can_resume(data: Any, path: Path, settings: Mapping[str, Any]) -> bool:
    try:
        plan(data, path, **settings)
    except IsofmError:
        return False
    return True


@cache
def _warm_up_torch() -> None:
    """Trigger torch's lazy imports, which take seconds and must not count toward a run's time budget."""
    log.info("Warming up with one update, which is discarded.")
    train("gaussians", recipe="iso", net="mlp-tiny", updates=1, compile=False, device="cpu")


def group_runs(runs: Sequence[Run]) -> Variants:
    """Label each run by its recipe, by the settings in which runs of that recipe differ, and by its data.

    An unfinished run, and one that repeats a seed, are not further seeds, so each has its own label.
    """
    variants: dict[str, list[Run]] = {}
    for run in runs:
        settings = run.get_settings()
        same_recipe = [other.get_settings() for other in runs if other.config.recipe == run.config.recipe]
        differences = {
            name: value
            for name, value in settings.items()
            if any(other[name] != value for other in same_recipe)
        }
        label = format_label(run.config.recipe, differences | _describe_data(run, runs))
        if not run.is_finished:
            label += f", unfinished at update {run.update_count:,}"
        while any(other.config.seed == run.config.seed for other in variants.get(label, ())):
            label += f", run={run.path.name}"
        variants.setdefault(label, []).append(run)
    return variants


def _describe_data(run: Run, runs: Sequence[Run]) -> dict[str, str]:
    """What tells the training data of `run` from the others', beyond the reader settings."""
    names = {each.source["fingerprint"]: format_source_name(each.source["data"]) for each in runs}
    fingerprint, settings = run.source["fingerprint"], run.get_settings()
    description = {"data": names[fingerprint]} if len(set(names.values())) > 1 else {}
    for other in runs:
        if (
            other.source["fingerprint"] != fingerprint
            and names[other.source["fingerprint"]] == names[fingerprint]
            and all(
                value == settings[name]
                for name, value in other.get_settings().items()
                if name in READER_SETTINGS
            )
        ):
            description["data_hash"] = fingerprint[:8]
    return description
