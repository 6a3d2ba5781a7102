"""Images and fields as conditions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from isofm.conditions.base import ConditionEncoder
from isofm.data import Dataset
from isofm.data.schema import ConditionImage
from isofm.data.storage import Array
from isofm.processors.pixels import sample_pixels
from isofm.processors.scaling import StandardScaler

MAX_BACKGROUND_FRAMES = 256
MIN_CAMERA_DEVIATION = 0.05  # limits the gain on a static camera's noise


class ImageEncoder(ConditionEncoder):
    """(B, H, W, C) in the user's units -> (B, C + 1, H, W): scaled by channel, then a channel of ones.

    uint8 is scaled as pixels are, so a network can copy it to its output. The null row is all zeros.
    """

    def __init__(self, image: ConditionImage) -> None:
        super().__init__()
        self.image = image
        self.scaler = None if image.dtype == "uint8" else StandardScaler(image.shape[2])
        self.peak = torch.nn.Buffer(torch.zeros(()))

    @property
    def null(self) -> Tensor:
        height, width, channels = self.image.shape
        return torch.zeros(channels + 1, height, width)

    def fit(self, data: Dataset) -> None:
        pixels = sample_pixels(self.extract_values(data))
        if self.scaler is None:
            # A mask may hold 0 and 1. Otherwise fine-tuning keeps the parent's peak for darker images.
            self.peak.fill_(1 if pixels.max() <= 1 else max(int(pixels.max()), int(self.peak)))
        else:
            self.scaler.fit(pixels, self.image.name)

    def extract_values(self, data: Dataset, device: torch.device | None = None) -> Array:
        return data.condition_images[self.image.name]

    def encode(self, values: Tensor) -> Tensor:
        if self.scaler is None:
            scaled = values.float() * (2 / self.peak) - 1
        else:
            scaled = self.scaler.transform(values.flatten(0, 2)).view(values.shape)
        return F.pad(scaled, (0, 1), value=1.0).permute(0, 3, 1, 2)


class CameraEncoder(ImageEncoder):
    """Also subtracts the mean frame, and standardizes the residual.

    A robot's frames are mostly static background, which would dominate the CNN's activations and gradients.
    """

    def __init__(self, image: ConditionImage) -> None:
        super().__init__(image)
        self.background = torch.nn.Buffer(torch.zeros_like(self.null))
        self.deviation = torch.nn.Buffer(torch.zeros(()))

    def fit(self, data: Dataset) -> None:
        if self.deviation > 0:  # fine-tuning keeps the parent's statistics
            return
        super().fit(data)
        values = self.extract_values(data)
        frames = super().encode(torch.tensor(values[:: math.ceil(len(values) / MAX_BACKGROUND_FRAMES)]))
        variance, mean = torch.var_mean(frames, dim=0, correction=0)
        self.background.copy_(mean)
        self.deviation.copy_(variance[:-1].mean().sqrt().clamp(min=MIN_CAMERA_DEVIATION))

    def encode(self, values: Tensor) -> Tensor:
        return (super().encode(values) - self.background) / self.deviation
