"""A perceptron for a table's ranks and one-hot modes, which can be conditioned on known cells."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.nets.architecture import Architecture
from isofm.nets.base import Network
from isofm.nets.layers import ConditionEmbedding, init_zero, normalize
from isofm.processors.table import KNOWN, ONE_HOT_SCALE

EMBEDDING_WIDTH = 64
RANK_FREQUENCIES = (2.0, 4.0, 8.0)
PRIOR_GAIN = 10  # the logits of rare categories must move faster than the learning rate allows
MIN_NOISE_SCALE = 1e-3
MIN_LOG_PROBABILITY = -30  # avoids slow subnormals
STUDENT_START_TIME = 0.4  # at 0, the likelihood term would ignore the noise
EXCLUDED_LOGIT = -1e12


class TabularMLP(Network):
    """Predicts the posterior over each column's modes, and the velocity follows from its mean.

    Given x = t x1 + (1 - t) x0, a one-hot x1 of scale s has the log-likelihood s t x / (1 - t)^2. That term
    is added to the logits, so the layers learn only what a row's other columns imply. Likewise, the ranks'
    velocity is a correction to that of independent standard normal data.
    """

    prefers_bfloat16 = False
    supports_imputation = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        (size,), width = architecture.shape, architecture.width
        self.category_sizes = architecture.category_sizes
        self.category_count = sum(self.category_sizes)
        self.rank_count = size - self.category_count
        input_size = (3 + 2 * len(RANK_FREQUENCIES)) * self.rank_count + 2 * self.category_count
        self.embedding = ConditionEmbedding(architecture, EMBEDDING_WIDTH)
        self.stem = nn.Linear(input_size + len(self.category_sizes) + EMBEDDING_WIDTH, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(architecture.depth))
        self.head = init_zero(nn.Linear(width, size))
        self.gate = init_zero(nn.Linear(EMBEDDING_WIDTH, 2))
        self.prior = nn.Parameter(torch.zeros(self.category_count))

    def forward(
        self, x: Tensor, t: Tensor, condition: Conditions | None = None, h: Tensor | None = None
    ) -> Tensor:
        embedding, t = self.embedding(t, condition, h), t[:, None]
        sizes = [self.rank_count, self.category_count]
        known = (condition or {}).get(KNOWN)
        known = F.pad(torch.zeros_like(x), (0, self.rank_count)) if known is None else known
        has_rank, excluded, known_ranks = known.split([*sizes, self.rank_count], 1)
        ranks, modes = x.split(sizes, 1)

        noise_scale = (1 - t).clamp(min=MIN_NOISE_SCALE)
        variance = t.square() + noise_scale.square()
        log_likelihood = ONE_HOT_SCALE * t / noise_scale.square() * modes
        log_prior = PRIOR_GAIN * self.prior + EXCLUDED_LOGIT * excluded
        standardized = torch.lerp(ranks * variance.rsqrt(), known_ranks, has_rank)
        angles = torch.stack([frequency * standardized for frequency in RANK_FREQUENCIES], 1)
        amplitudes = t.maximum(has_rank)[:, None] / 2
        features = [
            standardized * (1 - has_rank),
            torch.lerp(t / variance * ranks, known_ranks, has_rank),  # the posterior mean, as for the modes
            has_rank,
            (amplitudes * angles.sin()).flatten(1),
            (amplitudes * angles.cos()).flatten(1),
            ONE_HOT_SCALE * self._softmax(log_prior + log_likelihood),
            0.3 * modes * (1 - excluded),
            *(flags.mean(1, keepdim=True) for flags in self._split_columns(excluded, 1)),
            embedding,
        ]
        hidden = self.stem(torch.cat(features, 1))
        for layer in self.layers:
            hidden = hidden + F.silu(layer(normalize(hidden)))

        correction, logits = self.head(hidden).float().split(sizes, 1)
        rank_gain, log_mode_gain = self.gate(embedding).float().split(1, 1)
        rank_velocity = correction + ((2 * t - 1) / variance + rank_gain) * ranks
        rank_velocity = torch.lerp(rank_velocity, (known_ranks - ranks) / noise_scale, has_rank)
        posterior = self._softmax(logits + log_prior + log_mode_gain.exp() * log_likelihood)
        return torch.cat([rank_velocity, (ONE_HOT_SCALE * posterior - modes) / noise_scale], 1)

    def get_student_times(self, start: float, steps: int) -> tuple[float, ...]:
        return super().get_student_times(max(start, STUDENT_START_TIME), steps)

    def _split_columns(self, modes: Tensor, dim: int) -> tuple[Tensor, ...]:
        return modes.split(self.category_sizes, dim) if self.category_sizes else ()

    def _softmax(self, logits: Tensor) -> Tensor:
        """A softmax within each column. Along the leading axis, a CPU vectorizes it over the batch."""
        columns = [column.log_softmax(0) for column in self._split_columns(logits.T.contiguous(), 0)]
        return torch.cat(columns).clamp(min=MIN_LOG_PROBABILITY).exp().T if columns else logits
