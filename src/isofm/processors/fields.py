"""Fields: images in any dtype and units."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from isofm.data import Dataset, Schema
from isofm.processors.base import DataProcessor
from isofm.processors.pixels import sample_pixels
from isofm.processors.scaling import NO_KNEE, StandardScaler

MIN_RANGE_COVERAGE = 0.9  # of the interval between the bounds; a dtype's limits are no bounds of the data


class FieldProcessor(DataProcessor):
    """Any layout <-> (C, H, W), scaled by channel.

    A channel in which the data shows two bounds is mapped to [-1, 1], as pixels are. Any other is
    standardized.
    """

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.scaler = StandardScaler(schema.image_shape[2])

    @property
    def model_shape(self) -> tuple[int, ...]:
        height, width, channels = self.schema.image_shape
        return channels, height, width

    def fit(self, data: Dataset) -> Self:
        scaler, previous_scale = self.scaler, self.scaler.scale.clone()
        pixels = sample_pixels(self.schema.to_channels_last(data.examples))
        scaler.fit(pixels, "data")
        width = scaler.high - scaler.low
        is_bounded = torch.from_numpy(np.ptp(pixels.astype(float), axis=0)) > MIN_RANGE_COVERAGE * width
        is_bounded &= torch.minimum(-scaler.low_knee, scaler.high_knee) == NO_KNEE  # no outliers
        is_bounded &= scaler.scale != previous_scale  # fine-tuning keeps the parent's map
        scaler.mean[is_bounded] = (scaler.low + width / 2)[is_bounded]
        scaler.scale[is_bounded] = width[is_bounded] / 2
        return self

    def get_bounds(self) -> Tensor:
        return self.scaler.transform(torch.stack([self.scaler.low, self.scaler.high]))[..., None, None]

    def encode(self, examples: Tensor) -> Tensor:
        images = self.schema.to_channels_last(examples)
        return self.scaler.transform(images.flatten(0, 2)).view(images.shape).permute(0, 3, 1, 2)

    def decode(self, x: Tensor) -> Tensor:
        dtype: torch.dtype = getattr(torch, self.schema.dtype)
        images = x.permute(0, 2, 3, 1)
        values = self.scaler.inverse_transform(images.flatten(0, 2), dtype).view(images.shape)
        values = values if dtype.is_floating_point else values.round()
        return self.schema.from_channels_last(values).to(dtype).contiguous()
