"""Labels for unlabeled images and fields: k-means on their thumbnails."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions.label import LabelEncoder
from isofm.data import Dataset
from isofm.data.storage import Array, iter_chunks

THUMBNAIL_SIDE = 8
MAX_FIT_ROWS = 10_000
KMEANS_ITERATIONS = 15
HASHED_VALUES = 8  # one value has too few digits if the noise has been through half precision


class ClusterEncoder(LabelEncoder):
    """Thumbnails and centers are integers, so distances are exact and every process finds the same labels."""

    def __init__(self, cluster_count: int, channels: int) -> None:
        super().__init__(cluster_count)
        self.centers = nn.Buffer(torch.zeros(cluster_count, channels * THUMBNAIL_SIDE**2, dtype=torch.uint8))
        self.counts = nn.Buffer(torch.zeros(cluster_count, dtype=torch.int64))
        self.register_load_state_dict_post_hook(_check_counts)  # type: ignore[no-untyped-call]

    def fit(self, data: Dataset) -> None:
        """Centers that are already fitted initialize k-means, so fine-tuning keeps each cluster's meaning."""
        thumbnails = _make_thumbnails(data)
        sample = np.random.default_rng(0).permutation(thumbnails)[:MAX_FIT_ROWS]
        points = torch.tensor(sample, dtype=torch.float64)
        first_points = points[torch.arange(self.class_count) % len(points)]
        centers = self.centers.double() if self.counts.any() else first_points
        for _ in range(KMEANS_ITERATIONS):
            nearest = _find_nearest(sample, centers)
            sizes = nearest.bincount(minlength=self.class_count)[:, None]
            means = torch.zeros_like(centers).index_add(0, nearest, points) / sizes
            centers = means.round().where(sizes > 0, centers)
        self.centers.copy_(centers)
        self.counts.copy_(_find_nearest(thumbnails, centers).bincount(minlength=self.class_count))

    def extract_values(self, data: Dataset, device: torch.device | None = None) -> Array:
        return _find_nearest(_make_thumbnails(data), self.centers.double()).numpy()

    def sample_prior(self, noise: Tensor) -> Tensor:
        """A cluster for each row, in the data's proportions, so that noise is a sampler's only input.

        The fractional part of a sum of normal values is uniform, and almost independent of each of them.
        """
        total = noise.flatten(1)[:, :HASHED_VALUES].float().sum(1, keepdim=True)
        edges = self.counts.cumsum(0).double()
        return (total - total.floor() >= (edges[:-1] / edges[-1]).to(total)).sum(1)


def _check_counts(encoder: ClusterEncoder, incompatible_keys: object) -> None:
    if (encoder.counts < 0).any() or not encoder.counts.any():
        raise ValueError("the cluster counts must be non-negative, and not all zero")


def _make_thumbnails(data: Dataset) -> Array:
    """(N, C * side^2), uint8. A field is quantized over its display range."""
    low, high = torch.tensor(data.schema.display_range or [(0, 255)], dtype=torch.float64).T[..., None, None]
    gain = 255 / (high - low).where(high > low, 1)
    thumbnails = []
    for _, chunk in iter_chunks(data.schema.to_channels_last(data.examples)):
        means = F.adaptive_avg_pool2d(torch.tensor(chunk).double().permute(0, 3, 1, 2), THUMBNAIL_SIDE)
        thumbnails.append(((means - low) * gain).clamp(0, 255).flatten(1).byte())
    return torch.cat(thumbnails).numpy()


def _find_nearest(thumbnails: Array, centers: Tensor) -> Tensor:
    chunks = (torch.tensor(chunk).double() for _, chunk in iter_chunks(thumbnails))
    return torch.cat([(centers.square().sum(1) - 2 * chunk @ centers.T).argmin(1) for chunk in chunks])
