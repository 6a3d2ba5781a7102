"""Class labels."""

import torch
from torch import Tensor

from isofm.conditions.base import ConditionEncoder
from isofm.data import Dataset
from isofm.data.storage import Array


class LabelEncoder(ConditionEncoder):
    """Class indices, (B,) int64. The index `class_count` is the null label."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count

    @property
    def null(self) -> Tensor:
        return torch.tensor(self.class_count)

    def extract_values(self, data: Dataset, device: torch.device | None = None) -> Array:
        assert data.labels is not None
        return data.labels

    def encode(self, values: Tensor) -> Tensor:
        return values.long()
