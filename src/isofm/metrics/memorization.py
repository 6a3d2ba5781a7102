"""Memorization detection: the fraction of samples that are copies of training examples."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from isofm.metrics.distances import as_points
from isofm.metrics.features import Features
from isofm.metrics.summary import ExampleStream, sample_indices

MAX_QUERIES = 1000
DISTANCE_RATIO = 1 / 3


class MemorizationDetector:
    """Computes (s - b) / (1 - b), for a detection rate s among samples and a false positive rate b.

    Held-out real data is detected one time in nine in two dimensions, and more often if the data has
    duplicates. So b is measured, by leave-one-out on the training examples.

    Args:
        training: The training examples, (N, ...) in the data's units.
        features: The space in which to find nearest neighbors.
    """

    def __init__(self, training: NDArray[Any], features: Features) -> None:
        self.training, self.features = ExampleStream.from_array(training), features
        indices = sample_indices(len(training), MAX_QUERIES)
        queries = features(torch.from_numpy(training[indices]))
        self.false_positive_rate = self._compute_detection_rate(queries, torch.from_numpy(indices))

    def compute_metrics(self, sample_features: Tensor) -> dict[str, float]:
        """The "copies" metric of `sample_features` (N, D); empty if most training examples are duplicates."""
        baseline = self.false_positive_rate
        if baseline > 0.5:
            return {}
        rate = self._compute_detection_rate(sample_features[:MAX_QUERIES])
        return {"copies": max(0.0, (rate - baseline) / (1 - baseline))}

    def _compute_detection_rate(self, queries: Tensor, excluded_indices: Tensor | None = None) -> float:
        batches = self.training.iter_batches(0, self.training.count)
        training = (self.features(torch.from_numpy(batch)) for batch in batches)
        return float(detect_memorization(queries, training, excluded_indices).double().mean())


def detect_memorization(
    queries: Tensor, training: Iterable[Tensor], excluded_indices: Tensor | None = None
) -> Tensor:
    """Find the queries that are over three times closer to one training example than to any different one.

    A ratio, unlike a threshold on distance, does not flag a blurred average, which is close to many examples.

    Args:
        queries: (N, ...).
        training: The training examples, in batches (B, ...).
        excluded_indices: For each query, the index of a training example to ignore, (N,).

    Returns:
        A boolean mask, (N,).
    """
    queries = as_points(queries)
    nearest = second_nearest = queries.new_full((len(queries),), torch.inf)
    start = 0
    for batch in training:
        distances = torch.cdist(queries, as_points(batch))
        if excluded_indices is not None:
            batch_indices = torch.arange(start, start + len(batch))
            distances.masked_fill_(excluded_indices[:, None] == batch_indices, torch.inf)
        start += len(batch)
        # After the first batches, the two nearest neighbors change for few queries.
        improved = distances.amin(1) < second_nearest
        candidates = torch.column_stack([nearest[improved], second_nearest[improved], distances[improved]])
        nearest = nearest.masked_scatter(improved, candidates.amin(1))
        duplicates = candidates <= nearest[improved, None] + 1e-5  # above cdist's rounding error near zero
        candidates.masked_fill_(duplicates, torch.inf)
        second_nearest = second_nearest.masked_scatter(improved, candidates.amin(1))
    return nearest < DISTANCE_RATIO * second_nearest
