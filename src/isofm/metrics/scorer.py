"""Scoring any number of sample sets against one reference set, which is summarized once."""

from torch import Tensor

from isofm.data import Dataset, Schema
from isofm.metrics import distances
from isofm.metrics.cache import get_cached_summary
from isofm.metrics.features import FID_FEATURES, Features
from isofm.metrics.memorization import MemorizationDetector
from isofm.metrics.spectrum import Powers, SpectrumMeter, compare_powers, compute_mean_powers
from isofm.metrics.summary import MAX_PAIRWISE_ROWS, ExampleStream, Summary, compute_summary
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import IsofmError, format_parameter


class ValidationScorer:
    """Scores sample sets in one feature space.

    Args:
        reference: The real examples, or only the mean (D,) and covariance (D, D) of their features.
        features: The feature space.
        group: The processes that share the work.
        use_transport: Compute the Wasserstein and energy distances, which suit vectors, and not the
            Fréchet distance, KID, precision and recall.
        detector: If given, adds the "copies" metric.
    """

    def __init__(
        self,
        reference: Dataset | tuple[Tensor, Tensor],
        features: Features,
        group: ProcessGroup,
        *,
        use_transport: bool,
        detector: MemorizationDetector | None,
    ) -> None:
        self.features, self.group = features, group
        self.use_transport, self.detector = use_transport, detector
        self.reference: Summary | None = None
        if not isinstance(reference, Dataset):
            self.gaussian = reference
        elif use_transport:
            stream = ExampleStream.from_array(reference.examples, MAX_PAIRWISE_ROWS)
            self.reference = compute_summary(stream, features, group, with_moments=False)
        else:
            self.reference = get_cached_summary(reference, features, group)
            assert self.reference.moments
            self.gaussian = self.reference.moments.gaussian
        self.spectrum: tuple[Schema, Powers] | None = None
        if isinstance(reference, Dataset) and reference.schema.kind == "field":
            stream = ExampleStream.from_array(reference.examples, MAX_PAIRWISE_ROWS)
            self.spectrum = reference.schema, compute_mean_powers(stream, reference.schema)

    def get_caution(self, sample_count: int) -> str | None:
        """Why the Fréchet distance of `sample_count` samples is unreliable, or None."""
        count = min(sample_count, self.reference.count) if self.reference else sample_count
        if self.use_transport or count > len(self.gaussian[0]):
            return None
        return (
            f"the Fréchet distance is biased upwards: {count:,} examples cannot estimate the covariance of "
            f"{len(self.gaussian[0]):,} features"
        )

    def compute_metrics(self, samples: ExampleStream) -> dict[str, float]:
        """The metrics of `samples` by name, with the primary distance first."""
        meter = SpectrumMeter(samples, self.spectrum[0]) if self.spectrum else None
        summary = compute_summary(
            meter.stream if meter else samples,
            self.features,
            self.group,
            raw_features=self.detector.features if self.detector else None,
            with_moments=not self.use_transport,
        )
        metrics = self._compute_frechet(summary.moments) if summary.moments else {}
        if self.reference:
            compute_pairwise = _compute_transport_metrics if self.use_transport else _compute_feature_metrics
            metrics |= compute_pairwise(summary.features, self.reference.features)
        if meter and self.spectrum:
            metrics |= compare_powers(meter.get_mean_powers(self.group), self.spectrum[1])
        if self.detector:
            metrics |= self.detector.compute_metrics(summary.raw_features)
        return metrics

    def _compute_frechet(self, moments: distances.Moments) -> dict[str, float]:
        if len(moments.mean) != len(self.gaussian[0]):
            raise IsofmError(
                f"The reference statistics have {len(self.gaussian[0])} features, but {self.features.name} "
                f"gives {len(moments.mean)}. Set {format_parameter('features')} to those that produced them."
            )
        name = "fid" if self.features.name == FID_FEATURES else "fd"
        return {name: distances.gaussian_frechet(*moments.gaussian, *self.gaussian)}


def _compute_transport_metrics(samples: Tensor, references: Tensor) -> dict[str, float]:
    return {
        "wasserstein": distances.wasserstein(samples, references),
        "energy": distances.energy_distance(samples, references),
    }


def _compute_feature_metrics(samples: Tensor, references: Tensor) -> dict[str, float]:
    count = min(len(samples), len(references))  # the larger set would have smaller k-NN radii
    precision, recall = distances.precision_recall(samples[:count], references[:count])
    return {"kid": distances.kid(samples, references), "precision": precision, "recall": recall}
