"""Distances between distributions, estimated from sets of points with one point per row.

Everything is computed in float64 on the CPU. A point may have any shape, and is flattened.
"""

from dataclasses import dataclass
from typing import Self

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from isofm.utils.errors import IsofmError

BLOCK_SIZE = 512  # rows of a pairwise matrix held at once
MAX_TRANSPORT_POINTS = 1500  # an exact assignment takes cubic time


def as_points(x: Tensor) -> Tensor:
    """(N, ...) of any dtype and device as (N, D), float64, on the CPU."""
    return torch.as_tensor(x).detach().cpu().double().reshape(len(x), -1)


def shuffle_rows(x: Tensor) -> Tensor:
    """The rows in a random order that depends only on the row count."""
    return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]


@dataclass(frozen=True)
class Moments:
    """A set's size, mean (D,) and scatter sum (x - mean)(x - mean)^T. `a + b` describes the union."""

    count: int
    mean: Tensor
    scatter: Tensor

    @classmethod
    def from_points(cls, x: Tensor) -> Self:
        """The moments of `x`, (N, ...)."""
        x = as_points(x)
        mean = x.mean(0)
        centered = x - mean
        return cls(len(x), mean, centered.T @ centered)

    def __add__(self, other: "Moments") -> "Moments":
        # Chan's update. A running sum of squares would cancel if the mean is far above the deviation.
        count = self.count + other.count
        delta = other.mean - self.mean
        scatter = (self.scatter + other.scatter).addr_(delta, delta, alpha=self.count * other.count / count)
        return Moments(count, self.mean + delta * (other.count / count), scatter)

    @property
    def gaussian(self) -> tuple[Tensor, Tensor]:
        """The mean and the unbiased covariance."""
        return self.mean, self.scatter / max(self.count - 1, 1)


def frechet(a: Tensor, b: Tensor) -> float:
    """The Fréchet distance between Gaussians fitted to `a` (N, ...) and `b` (M, ...)."""
    return gaussian_frechet(*Moments.from_points(a).gaussian, *Moments.from_points(b).gaussian)


def gaussian_frechet(mean_a: Tensor, cov_a: Tensor, mean_b: Tensor, cov_b: Tensor) -> float:
    """|mean_a - mean_b|^2 + tr(A + B - 2 (A^1/2 B A^1/2)^1/2), for means (D,), covariances A, B (D, D).

    Only symmetric eigenproblems are solved, so singular covariances give a real, finite result.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(cov_a)
    root = eigenvectors * _sqrt_eigenvalues(eigenvalues)
    cross_term = _sqrt_eigenvalues(torch.linalg.eigvalsh(root.T @ cov_b @ root)).sum()
    distance = (mean_a - mean_b).square().sum() + cov_a.trace() + cov_b.trace() - 2 * cross_term
    return max(float(distance), 0.0)


def _sqrt_eigenvalues(eigenvalues: Tensor) -> Tensor:
    """Square roots, with zero for the rounding error in a null space, which a square root would amplify."""
    tolerance = eigenvalues.abs().max() * 8 * torch.finfo(eigenvalues.dtype).eps
    return eigenvalues.where(eigenvalues > tolerance, 0).sqrt()


def kid(a: Tensor, b: Tensor) -> float:
    """The Kernel Inception Distance: the unbiased squared MMD under k(x, y) = (x.y / D + 1)^3.

    Args:
        a, b: (N, ...) and (M, ...), with N, M >= 2.

    Returns:
        The estimate, which can be negative for two sets from one distribution.
    """
    a, b = as_points(a), as_points(b)

    def sum_kernel(x: Tensor, y: Tensor) -> float:
        return sum(float((rows @ y.T).div_(x.shape[1]).add_(1).pow_(3).sum()) for rows in x.split(BLOCK_SIZE))

    def compute_self_term(x: Tensor) -> float:
        diagonal = float((x.square().mean(1) + 1).pow(3).sum())
        return (sum_kernel(x, x) - diagonal) / (len(x) * (len(x) - 1))

    return compute_self_term(a) + compute_self_term(b) - 2 * sum_kernel(a, b) / (len(a) * len(b))


def precision_recall(samples: Tensor, references: Tensor, *, k: int = 3) -> tuple[float, float]:
    """k-nearest-neighbor precision and recall. Low fidelity reduces precision, and low diversity recall.

    Args:
        samples, references: (N, ...) and (M, ...).
        k: A set's manifold is the union of the balls that reach from its points to their k-th neighbors.

    Returns:
        The fraction of samples inside the references' manifold, and of references inside the samples'.
    """
    samples, references = as_points(samples), as_points(references)
    return _compute_coverage(samples, references, k), _compute_coverage(references, samples, k)


def _compute_coverage(points: Tensor, manifold: Tensor, k: int) -> float:
    rank = min(k + 1, len(manifold))  # each point is its own nearest neighbor
    radii = torch.cat(
        [
            torch.cdist(rows, manifold).topk(rank, largest=False).values[:, -1]
            for rows in manifold.split(BLOCK_SIZE)
        ]
    )
    inside = sum(
        int((torch.cdist(rows, manifold) <= radii).any(1).sum()) for rows in points.split(BLOCK_SIZE)
    )
    return inside / len(points)


def wasserstein(a: Tensor, b: Tensor, *, points: int = MAX_TRANSPORT_POINTS) -> float:
    """W1: the mean Euclidean distance under the optimal one-to-one matching of `a` with `b`.

    Args:
        a, b: (N, ...) and (M, ...).
        points: The maximum size of one assignment problem.

    Returns:
        The exact distance if N = M <= `points`. Otherwise the sets are shuffled and split into equal
        blocks, and the result is the mean over as many disjoint blocks as both sets fill.
    """
    size = min(len(a), len(b), points)
    a, b = shuffle_rows(as_points(a)), shuffle_rows(as_points(b))
    costs = []
    for stop in range(size, min(len(a), len(b)) + 1, size):
        cost = torch.cdist(a[stop - size : stop], b[stop - size : stop]).numpy()
        costs.append(float(cost[linear_sum_assignment(cost)].mean()))
    return sum(costs) / len(costs)


def energy_distance(a: Tensor, b: Tensor) -> float:
    """2 E|x - y| - E|x - x'| - E|y - y'| between the empirical distributions of (N, ...) and (M, ...)."""
    a, b = as_points(a), as_points(b)

    def compute_mean_distance(x: Tensor, y: Tensor) -> float:
        return sum(float(torch.cdist(rows, y).sum()) for rows in x.split(BLOCK_SIZE)) / (len(x) * len(y))

    cross_term = 2 * compute_mean_distance(a, b)
    return max(cross_term - compute_mean_distance(a, a) - compute_mean_distance(b, b), 0.0)


def energy_score(forecasts: Tensor, outcomes: Tensor) -> float:
    """E|x - y| - E|x - x'| / 2, averaged over N cases; lowest when x has the distribution of y.

    Args:
        forecasts: (N, M, ...), with M >= 2 draws x for each case.
        outcomes: (N, ...), the observed y of each case.

    Returns:
        The score. Its second term excludes each draw's distance to itself, so a small M adds no bias.
    """
    if forecasts.ndim < 2 or forecasts.shape[1] < 2 or forecasts[:, 0].shape != outcomes.shape:
        raise IsofmError(
            "energy_score needs forecasts (N, M, ...) with M >= 2 draws for each of the outcomes (N, ...); "
            f"got {tuple(forecasts.shape)} and {tuple(outcomes.shape)}."
        )
    scores = [
        (x - y).norm(dim=1).mean() - torch.pdist(x).mean() / 2
        for x, y in zip(map(as_points, forecasts), as_points(outcomes), strict=True)
    ]
    return float(torch.stack(scores).mean())
