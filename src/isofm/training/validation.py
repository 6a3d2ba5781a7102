"""Validation during training: preview images and scores."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from isofm.data import Dataset
from isofm.data.fields import to_display_images
from isofm.data.images import make_grid
from isofm.metrics.evaluation import evaluate
from isofm.metrics.features import get_offline_features
from isofm.metrics.score import Score
from isofm.model.generator import Generator
from isofm.model.request import get_condition_arguments
from isofm.training.budget import Budget
from isofm.training.checkpoint import TrainProgress
from isofm.training.config import Config
from isofm.training.logger import TrainLogger
from isofm.utils.files import write_atomically

PREVIEW_COLUMNS = 10
PREVIEW_COUNT = 5
SLOW_PREVIEW_SIZE = 2  # both the count and the columns, where a VAE takes seconds to decode each image
SANITY_CHECK_SAMPLES = 16


class Validator:
    def __init__(
        self, generator: Generator, data: Dataset, config: Config, budget: Budget, logger: TrainLogger
    ) -> None:
        self.generator, self.data, self.config = generator, data, config
        self.budget, self.logger = budget, logger
        is_slow = generator.metadata.vae and generator.device.type == "cpu"
        self.preview_count = SLOW_PREVIEW_SIZE if is_slow else PREVIEW_COUNT
        self.preview_columns = SLOW_PREVIEW_SIZE if is_slow else PREVIEW_COLUMNS

    def run_sanity_check(self, fraction: float) -> None:
        """Score the model once and discard the result, so that an invalid setting fails before training."""
        count, samples = self.config.eval_count, self.config.eval_samples
        if count:
            self._compute_scores(min(samples, SANITY_CHECK_SAMPLES))
        if self.config.minutes and count - math.floor(fraction * count) == 1:
            with self.budget.reserve_time("score"):  # no earlier score will show how long the last one takes
                self._compute_scores(samples)

    def run_validation(self, progress: TrainProgress, previous_fraction: float) -> None:
        """Write a preview and score the model, if either became due since `previous_fraction`."""

        def is_due(count: int) -> bool:
            return math.floor(progress.fraction * count) > math.floor(previous_fraction * count)

        if is_due(self.preview_count) and self.data.schema.is_spatial and self.has_finite_samples():
            with self.budget.reserve_time("preview"):
                self._write_preview(progress.update)
                self.logger.log_preview(progress)
        if is_due(self.config.eval_count) and self.has_finite_samples():
            with self.budget.reserve_time("score"):
                for score in self._compute_scores(self.config.eval_samples):
                    self.logger.log_metrics(progress, score=score.as_dict())

    def has_finite_samples(self) -> bool:
        """Weights can be finite and yet so large that the samples are not."""
        inputs = self.generator.inputs(2, seed=0, **get_condition_arguments(self.data, [0]))
        with torch.inference_mode():
            return bool(self.generator.create_sampler()(*inputs).isfinite().all())

    def _compute_scores(self, sample_count: int) -> list[Score]:
        return evaluate(
            self.generator,
            self.data,
            guidance=self.config.eval_guidance,
            features=self.config.eval_features or get_offline_features(self.data.schema),
            n=sample_count,
            copies=False,
            alone=True,
        )

    def _sample(self, n: int, steps: int | None = None) -> NDArray[Any]:
        conditions = get_condition_arguments(self.data, np.arange(n) * len(self.data) // n)
        return np.asarray(self.generator.sample(n, steps=steps, seed=0, **conditions))

    def _write_preview(self, update: int) -> None:
        """A row for each step count, from the same noise."""
        columns = self.preview_columns
        rows = [self._sample(columns, steps) for steps in self.generator.metadata.default_step_counts]
        with write_atomically(self.logger.directory.get_preview_path(update)) as temporary:
            images = to_display_images(np.concatenate(rows), self.data.schema)
            make_grid(images, columns).save(temporary)
