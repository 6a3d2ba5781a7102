"""Run the paper's study: the eight rows of Table 1, and the toy problem of Figure 1."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from isofm.data import Dataset, read
from isofm.data.outputs import check_output
from isofm.data.provenance import register_training_data
from isofm.data.reading import get_source_name
from isofm.metrics.features import FeatureExtractor, get_offline_features
from isofm.metrics.score import Score
from isofm.model.run_directory import RunDirectory
from isofm.studies.formatting import format_source_name
from isofm.studies.paper import EXPERIMENTS, LABEL_DROPOUT, PAIRS, SCALES, STEPS, Scale
from isofm.studies.reproduction_page import OUTPUT_NAMES, ExperimentResult, ReproductionPage
from isofm.studies.runs import Run, train_run
from isofm.studies.scorer import TestScorer
from isofm.training.new_run import check_new_run
from isofm.utils.errors import IsofmError, format_parameter, log
from isofm.utils.files import expand_path

TOY_DATA = "gaussians"


def reproduce(
    out: str | Path,
    *,
    data: Any = "cifar10",
    scale: str = "cpu",
    features: str | FeatureExtractor | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Train and score the runs of the paper's study. Repeating the call resumes it.

    Args:
        out: The directory for the runs, the report, `table.md` and the figures as PNG files.
        data: Images with labels.
        scale: "paper" is the paper's configuration. "gpu" is ten minutes per run, "cpu" is 2,500 updates
            of a small U-Net per run, and "smoke" only shows that the command works.
        features: As in `evaluate`. By default "inception" at the paper's scale, and otherwise "random".
        device: By default, the best available.
        overwrite: Replace results that isofm did not write, and runs that cannot be resumed.

    Returns:
        The path of `out/report.html`.
    """
    if scale not in SCALES:
        raise IsofmError(f"There is no scale {scale!r}. Choose from {', '.join(SCALES)}.")
    out, study, source_name = expand_path(out), SCALES[scale], get_source_name(data)
    for name in OUTPUT_NAMES:
        check_output(out / name, overwrite)
    check_new_run(RunDirectory(out), source_name, has_previews=True)  # the runs see only splits in memory
    features = study.features if features is None else features
    if callable(features) and not study.validation_size:
        raise IsofmError(
            "At the paper's scale, scores are computed during training, "
            f"so {format_parameter('features')} must be a name and not a function."
        )
    splits = DataSplits.from_source(data, study)
    register_training_data(source_name, out / EXPERIMENTS[0].directory_name)
    test_scorer = TestScorer(splits.test, features, study.sample_count, device)
    base_settings = study.settings | {
        "flips": True,
        "device": device,
        "eval_features": features if isinstance(features, str) else get_offline_features(splits.test.schema),
    }

    results = {}
    for number, experiment in enumerate(EXPERIMENTS, 1):
        log.info("Run %d of %d: %s, %s.", number, len(EXPERIMENTS), experiment.setup, experiment.method)
        examples = splits.training if experiment.is_conditional else splits.training.without_labels()
        guidance_scales = study.guidance_scales if experiment.is_conditional else (1.0,)
        overrides = {
            "label_dropout": LABEL_DROPOUT if experiment.is_conditional else 0,
            "eval_guidance": (1.0,) if study.validation_size else guidance_scales,
        }
        run = train_run(
            examples,
            out / experiment.directory_name,
            base_settings | experiment.settings | overrides,
            overwrite,
        )
        if splits.validation is None:
            results[experiment] = _select_best_in_training(run)
        else:
            validation_scorer = TestScorer(splits.validation, features, study.validation_size, device)
            results[experiment] = _select_on_validation(run, guidance_scales, validation_scorer, test_scorer)

    toy_settings = {"updates": study.toy_updates, "compile": False, "eval_count": 0, "device": device}
    toy_runs = {
        experiment.method: train_run(
            TOY_DATA, out / f"toy-{experiment.recipe}", toy_settings | experiment.settings, overwrite
        )
        for experiment in PAIRS[0]
    }
    page = ReproductionPage(
        scale, format_source_name(data), splits.test_name, results, toy_runs, read(TOY_DATA), device
    )
    return page.write(out, overwrite)


@dataclass(frozen=True)
class DataSplits:
    """Disjoint splits, except at the paper's scale, which scores against the training set."""

    training: Dataset
    validation: Dataset | None
    test: Dataset
    test_name: str

    @classmethod
    def from_source(cls, source: Any, study: Scale) -> Self:
        data = read(source)
        if not data.schema.is_image or data.labels is None:
            raise IsofmError(
                f"The study needs images with labels, unlike {format_source_name(source)!r}. Try cifar10."
            )
        if not study.validation_size:
            return cls(data, None, data, "the training set")
        indices = np.random.default_rng(0).permutation(len(data))
        max_holdout = len(data) // 10
        if max_holdout < 2:
            raise IsofmError(f"The study needs at least 20 images, got {len(data)}.")
        validation_indices, training_indices = np.split(indices, [min(study.validation_size, max_holdout)])
        test, test_name = read(source, split="test"), "the test split"
        if test.compute_fingerprint() == data.compute_fingerprint():  # the source has a single split
            test_indices, training_indices = np.split(training_indices, [max_holdout])
            test = data.take(np.sort(test_indices))
            test_name = "a subset held out from training and from validation"
        return cls(
            data.take(np.sort(training_indices)), data.take(np.sort(validation_indices)), test, test_name
        )


def _select_best_in_training(run: Run) -> ExperimentResult:
    """The paper's protocol: for each step count, the best score over the epochs and the guidance scales."""
    histories = [run.get_validation_history(steps) for steps in STEPS]
    best_scores = [_get_best_score([record.score for record in history]) for history in histories]
    return ExperimentResult(run, best_scores, None)


def _select_on_validation(
    run: Run, guidance_scales: tuple[float, ...], validation_scorer: TestScorer, test_scorer: TestScorer
) -> ExperimentResult:
    """The final model's test scores, at the guidance scale that validation selects for each step count."""
    unguided = test_scorer.score_run(run, STEPS)
    if len(guidance_scales) == 1:
        return ExperimentResult(run, unguided, unguided)
    selected = []
    for steps in STEPS:
        guidance = _get_best_score(validation_scorer.score_run(run, [steps], guidance_scales)).guidance
        assert guidance is not None
        selected += test_scorer.score_run(run, [steps], [guidance])
    return ExperimentResult(run, selected, unguided)


def _get_best_score(scores: list[Score]) -> Score:
    return min(scores, key=lambda score: score.distance)
