"""Arrays of any shape, dtype and units."""

import math
from typing import Self

import torch
from torch import Tensor

from isofm.data import Dataset, Schema
from isofm.processors.base import DataProcessor
from isofm.processors.scaling import StandardScaler


class ArrayProcessor(DataProcessor):
    """Standardizes each value. Of three axes, the last is the channel axis if it is the shortest."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.scaler = StandardScaler(math.prod(schema.shape))
        self.channels_last = len(schema.shape) == 3 and schema.shape[2] < min(schema.shape[:2])

    @property
    def model_shape(self) -> tuple[int, ...]:
        shape = self.schema.shape
        return (shape[2], *shape[:2]) if self.channels_last else shape

    def fit(self, data: Dataset) -> Self:
        self.scaler.fit(data.examples, "data")
        return self

    def encode(self, examples: Tensor) -> Tensor:
        x: Tensor = self.scaler.transform(examples.flatten(1)).unflatten(1, self.schema.shape)
        return x.permute(0, 3, 1, 2) if self.channels_last else x

    def decode(self, x: Tensor) -> Tensor:
        dtype: torch.dtype = getattr(torch, self.schema.dtype)
        x = x.permute(0, 2, 3, 1) if self.channels_last else x
        values: Tensor = self.scaler.inverse_transform(x.flatten(1), dtype).unflatten(1, self.schema.shape)
        return (values if dtype.is_floating_point else values.round()).to(dtype).contiguous()
