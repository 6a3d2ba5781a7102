"""Continuous conditions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions.base import ConditionEncoder
from isofm.data import Dataset
from isofm.data.storage import Array
from isofm.processors.scaling import NO_KNEE, StandardScaler

NEAR_CONSTANT_DEVIATION = 1e-3  # relative to the mean, or to 1 if that is larger
NEAR_CONSTANT_LIMIT = 30.0  # standard deviations


class VectorEncoder(ConditionEncoder):
    """(B, size) in the user's units -> (B, size + 1): standardized, then a 1. The null row is all zeros.

    Standardization magnifies a small change in a nearly constant feature beyond anything seen in training.
    Such a feature reads as its mean once it exceeds its `limit`, in standard deviations; a constant always.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.scaler = StandardScaler(size)
        self.limit = nn.Buffer(torch.full((size,), NO_KNEE))

    @property
    def null(self) -> Tensor:
        return torch.zeros(self.size + 1)

    def fit(self, data: Dataset) -> None:
        scaler = self.scaler
        scaler.fit(self.extract_values(data), "condition")
        is_near_constant = scaler.scale < NEAR_CONSTANT_DEVIATION * scaler.mean.abs().clamp(min=1)
        self.limit.fill_(NO_KNEE).masked_fill_(is_near_constant, NEAR_CONSTANT_LIMIT)
        self.limit.masked_fill_(scaler.low == scaler.high, 0)

    def extract_values(self, data: Dataset, device: torch.device | None = None) -> Array:
        assert data.condition is not None
        return data.condition

    def encode(self, values: Tensor) -> Tensor:
        x = self.scaler.transform(values)
        # The final 1 distinguishes a condition that equals the mean from the null condition.
        return F.pad(x.where(x.abs() <= self.limit.to(x), 0), (0, 1), value=1.0)


class RawVectorEncoder(ConditionEncoder):
    """A vector in a distilled module's own units, then a 1."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    @property
    def null(self) -> Tensor:
        return torch.zeros(self.size + 1)

    def extract_values(self, data: Dataset, device: torch.device | None = None) -> Array:
        assert data.condition is not None
        return data.condition

    def encode(self, values: Tensor) -> Tensor:
        return F.pad(values.float(), (0, 1), value=1.0)
