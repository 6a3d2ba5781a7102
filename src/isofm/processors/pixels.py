"""uint8 images."""

import numpy as np
import torch
from torch import Tensor

from isofm.data.storage import Array, iter_chunks
from isofm.processors.base import DataProcessor

MAX_SAMPLED_PIXELS = 2**21


class PixelProcessor(DataProcessor):
    """(H, W, C) in 0..255 <-> (C, H, W) in [-1, 1]."""

    is_pixel_space = True

    @property
    def model_shape(self) -> tuple[int, ...]:
        height, width, channels = self.schema.shape
        return channels, height, width

    def get_bounds(self) -> Tensor:
        return torch.tensor([-1.0, 1.0])

    def encode(self, examples: Tensor) -> Tensor:
        return (examples.float() / 127.5 - 1).permute(0, 3, 1, 2)

    def decode(self, x: Tensor) -> Tensor:
        levels = (x.permute(0, 2, 3, 1).float() + 1) * 127.5
        return levels.clamp(0, 255).round().to(torch.uint8).contiguous()


def sample_pixels(images: Array) -> Array:
    """(N, H, W, C) -> (M, C): a seeded sample for channel statistics, with the extremes of every chunk."""
    rng, fraction = np.random.default_rng(0), MAX_SAMPLED_PIXELS * images.shape[-1] / images.size
    parts = []
    for _, chunk in iter_chunks(images):
        pixels = chunk.reshape(-1, images.shape[-1])
        parts += [pixels[rng.random(len(pixels)) < fraction], pixels.min(0)[None], pixels.max(0)[None]]
    return np.concatenate(parts)
