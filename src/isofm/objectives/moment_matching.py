"""Post-training for tables: endpoint regression, with the data's first and second moments as a constraint."""

import torch
from torch import Tensor, nn

from isofm.flow.convention import STANDARD
from isofm.flow.sampling import get_endpoint, integrate
from isofm.objectives.base import Batch, Objective, Student, bind_precision
from isofm.processors.table import ONE_HOT_SCALE

MOMENT_WEIGHT = 0.4
RANK_THRESHOLDS = (-1.28, -0.52, 0.0, 0.52, 1.28)  # the normal quantiles of 0.1, 0.3, ..., 0.9
THRESHOLD_SHARPNESS = 2.0
WHITENING_EPSILON, MIN_VARIANCE = 0.01, 0.05
ERROR_HORIZON = 20  # updates


class MomentMatching(Objective):
    """Regression blends the flow's samples where its map is discontinuous, which biases pairs of columns.

    The second loss descends the chi-square distance of those pairs from the data. One batch estimates it
    poorly, so its gradient uses a running average of the error.

    Args:
        real: Rows of the data in model space, (N, D).
        category_sizes: The lengths of the one-hot vectors with which a row ends.
    """

    def __init__(self, student: Student, real: Tensor, category_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.student = student
        self.sizes = [real.shape[1] - sum(category_sizes), *category_sizes]
        features = self._extract_features(real)
        mean = features.mean(0)
        mean[-1] = 0  # the constant feature, whose products are the first moments
        centered = features - mean
        eigenvalues, basis = torch.linalg.eigh((centered.T @ centered).cpu() / len(real))
        whitening = (basis * (eigenvalues + WHITENING_EPSILON).rsqrt() @ basis.T).to(real)
        whitened = centered @ whitening
        moments = whitened.T @ whitened / len(real)
        variances = whitened.square().T @ whitened.square() / len(real) - moments.square() + MIN_VARIANCE
        self.mean, self.whitening, self.moments, self.variances, self.error = map(
            nn.Buffer, (mean, whitening, moments, variances, torch.zeros_like(moments))
        )

    def get_running_state(self) -> dict[str, Tensor]:
        return {"error": self.error}

    def forward(self, batch: Batch, progress: Tensor, phase: int) -> dict[str, Tensor]:
        net, times = self.student.net, self.student.times
        velocity, start = bind_precision(net, self.student.precision), net.scale_noise(batch.x0, times[0])
        x = get_endpoint(integrate(velocity, start, times, "euler", batch.condition, STANDARD))
        whitened = (self._extract_features(x) - self.mean) @ self.whitening
        error = whitened.T @ whitened / len(x) - self.moments
        distance = (error * (self.error / self.variances)).sum()
        self.error.lerp_(error.detach().nan_to_num(0, 0, 0), 1 / ERROR_HORIZON)
        return {"endpoint": (x - batch.x1).square().mean(), "moments": MOMENT_WEIGHT * distance / x.shape[1]}

    def _extract_features(self, x: Tensor) -> Tensor:
        """The decoded modes with straight-through gradients, soft thresholds of the ranks, and a 1."""
        ranks, *columns = x.split(self.sizes, 1)
        modes = [
            (scores == scores.amax(1, keepdim=True)) + (scores - scores.detach()) / ONE_HOT_SCALE
            for scores in columns
        ]
        thresholds = [(THRESHOLD_SHARPNESS * (ranks - threshold)).tanh() for threshold in RANK_THRESHOLDS]
        return torch.cat([*modes, *thresholds, torch.ones_like(x[:, :1])], 1)
