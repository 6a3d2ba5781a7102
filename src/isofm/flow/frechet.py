"""Post-training by matching the data's feature statistics."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from isofm.utils.errors import IsofmError

RIDGE = 0.03  # of the mean eigenvalue; it bounds the weight of directions in which the data hardly varies


class FeatureMoments:
    """The class means and the second moment of real features, accumulated a batch at a time.

    Args:
        class_count: The number of classes; 1 for data without labels.
    """

    def __init__(self, class_count: int = 1) -> None:
        self.counts = torch.zeros(class_count, dtype=torch.float64)
        self.class_sums = self.product_sum = torch.zeros((), dtype=torch.float64)

    @torch.no_grad()
    def add(self, features: Tensor, labels: Tensor | None = None) -> Self:
        """Add `features`, (B, D) or (B, L, D) for L positions, of the classes `labels`, (B,) int64."""
        features, labels = _prepare_inputs(features, labels)
        rows, labels = features.flatten(0, 1), labels.cpu()
        sums = self.counts.new_zeros(len(self.counts), rows.shape[1])
        self.class_sums = self.class_sums + sums.index_add_(0, labels, features.mean(1).cpu().double())
        self.product_sum = self.product_sum + (rows.T @ rows).cpu().double() / features.shape[1]
        self.counts += labels.bincount(minlength=len(self.counts))
        return self

    def compute_statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """The class priors (C,), the class means (C, D), and the second moment about those means (D, D)."""
        counts, total = self.counts[:, None], self.counts.sum()
        # One pseudo-example at the overall mean regularizes rare classes.
        means = (self.class_sums + self.class_sums.sum(0) / total) / (counts + 1)
        cross = means.T @ self.class_sums
        covariance = (self.product_sum - cross - cross.T + means.T @ (counts * means)) / total
        return self.counts.clamp(min=1) / total, means, covariance


class FrechetLoss(nn.Module):
    """The squared Fréchet distance from generated features to real ones, expanded to second order.

    In the eigenbasis of the real within-class covariance, with eigenvalues l, it is

        sum_c p_c |mean error of class c|^2 + sum_ij (second-moment error)_ij^2 / (2 (l_i + l_j))

    divided by sum_i l_i. It needs no matrix root. The errors are running averages, so small batches
    suffice, and each square is the product of two half-batch estimates, so a batch's own sampling noise does
    not push its samples together.

        frechet = isofm.FrechetLoss(isofm.FeatureMoments(10).add(encoder(real_images), real_labels))
        loss = frechet(encoder(student(noise, labels)), labels)

    Args:
        real: The moments of the real features.
        horizon: The number of generated examples that the running averages span.
        whitening: Features are first scaled by l^(-whitening / 2); 0 keeps their metric, and 1 whitens them.
    """

    def __init__(self, real: FeatureMoments, *, horizon: int = 256, whitening: float = 0.0) -> None:
        super().__init__()
        self.horizon = horizon
        priors, means, covariance = real.compute_statistics()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        eigenvalues = eigenvalues.clamp(min=0)
        regularized = eigenvalues + RIDGE * eigenvalues.mean() + 1e-12
        gains = regularized**-whitening
        gains = gains / (regularized * gains).sum()
        variances = regularized * gains

        def make_buffer(values: Tensor) -> nn.Buffer:
            return nn.Buffer(values.float().contiguous())

        self.means, self.priors = make_buffer(means), make_buffer(priors)
        self.basis = make_buffer(eigenvectors * gains.sqrt())
        self.variances = make_buffer(eigenvalues * gains)
        self.weights = make_buffer(0.5 / (variances[:, None] + variances))
        self.spread = make_buffer(regularized.sum().sqrt())
        self.mean_error = make_buffer(torch.zeros_like(means))
        self.moment_error = make_buffer(torch.zeros_like(eigenvectors))

    def forward(self, features: Tensor, labels: Tensor | None = None) -> Tensor:
        """Update the running errors with generated `features`, (B, D) or (B, L, D), and `labels`, (B,).

        Returns:
            The estimated distance, a scalar. Only this batch's part of the averages has gradients.
        """
        features, labels = _prepare_inputs(features, labels)
        if len(features) < 2:
            raise IsofmError(f"The Fréchet loss needs a batch of at least 2 rows, got {len(features)}.")
        rate = min(1, len(features) / self.horizon)
        residuals = (features - self.means[labels, None]) @ self.basis
        (mean_a, moment_a), (mean_b, moment_b) = (
            self._estimate_errors(*half, rate)
            for half in zip(residuals.chunk(2), labels.chunk(2), strict=True)
        )
        distance = (self.priors @ (mean_a * mean_b)).sum() + (self.weights * moment_a * moment_b).sum()
        with torch.no_grad():
            for running, a, b in ((self.mean_error, mean_a, mean_b), (self.moment_error, moment_a, moment_b)):
                running.copy_(((a + b) / 2).where(distance.isfinite(), running))
        return distance

    def _estimate_errors(self, residuals: Tensor, labels: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        one_hot = labels == torch.arange(len(self.priors), device=labels.device)[:, None]
        mean_error = one_hot / (self.priors[:, None] * len(labels)) @ residuals.mean(1)
        rows = residuals.flatten(0, 1)
        moment_error = rows.T @ rows / len(rows) - self.variances.diag()
        return (
            rate * mean_error + (1 - rate) * self.mean_error,
            rate * moment_error + (1 - rate) * self.moment_error,
        )


def normalize_gradient(x: Tensor, norm: Tensor | float = 1.0) -> Tensor:
    """The identity, whose backward pass rescales the gradient to this Euclidean norm. It balances losses."""
    result: Tensor = _NormalizeGradient.apply(x, norm)
    return result


class _NormalizeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Tensor | float) -> Tensor:
        ctx.norm = norm
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * (ctx.norm / torch.linalg.vector_norm(gradient).clamp(min=1e-20)), None


def _prepare_inputs(features: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    labels = features.new_zeros(len(features), dtype=torch.int64) if labels is None else labels
    if features.ndim not in (2, 3) or labels.shape != features.shape[:1]:
        raise IsofmError(
            "Expected features (N, D) or (N, L, D) and labels (N,); "
            f"got {tuple(features.shape)} and {tuple(labels.shape)}."
        )
    return (features if features.ndim == 3 else features[:, None]).float(), labels
