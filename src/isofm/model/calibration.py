"""The spectrum and tone correction that image models of format 1 carry. It is applied, and never fitted."""

import math
from typing import Annotated

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

BAND_COUNT = 9
MIN_GAIN, MAX_GAIN = 0.5, 1.3
LEVELS = np.arange(-64, 320)  # the gray levels at which a curve is stored: samples overshoot 0 to 255

Gain = Annotated[float, Field(ge=MIN_GAIN, le=MAX_GAIN)]
Gains = Annotated[tuple[Gain, ...], Field(min_length=BAND_COUNT, max_length=BAND_COUNT)]
Level = Annotated[int, Field(ge=0, le=255)]
Curve = Annotated[tuple[Level, ...], Field(min_length=len(LEVELS), max_length=len(LEVELS))]


class Calibration(BaseModel):
    """A function of images in model space, (B, C, H, W)."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    gains: Gains | None
    """For bands of spatial frequency, from the mean to the finest."""
    curves: tuple[Curve, ...]
    """For each channel, the gray level that each of `LEVELS` then becomes."""

    def __call__(self, x: Tensor) -> Tensor:
        table = x.new_tensor(self.curves).flatten() / 127.5 - 1
        position = (_to_gray_levels(_apply_gains(x, self.gains)) - int(LEVELS[0])).clamp(0, len(LEVELS) - 1)
        below = position.nan_to_num().floor().clamp(max=len(LEVELS) - 2)
        index = below.long() + len(LEVELS) * torch.arange(len(self.curves), device=x.device)[:, None, None]
        return torch.lerp(table[index], table[index + 1], position - below)


def _to_gray_levels(x: Tensor) -> Tensor:
    return (x + 1) * 127.5


def _apply_gains(x: Tensor, gains: Gains | None) -> Tensor:
    if gains is None:
        return x
    vertical, horizontal = _make_dct_matrix(x, 2), _make_dct_matrix(x, 3)
    return (
        vertical.T
        @ (vertical @ x @ horizontal.T * (_make_band_weights(x) @ x.new_tensor(gains)))
        @ horizontal
    )


def _make_dct_matrix(x: Tensor, axis: int) -> Tensor:
    """The orthonormal cosine transform along an axis. As a matrix it exports to ONNX, unlike an FFT."""
    index = torch.arange(x.shape[axis], device=x.device)
    basis = torch.cos(math.pi / len(index) * index[:, None] * (index + 0.5))
    return torch.nn.functional.normalize(basis)


def _make_band_weights(x: Tensor) -> Tensor:
    """The triangular weight of each frequency in each band, (H, W, BAND_COUNT)."""
    vertical, horizontal = (torch.arange(side, device=x.device) / side for side in x.shape[2:])
    radius = (BAND_COUNT - 1) * (vertical[:, None] ** 2 + horizontal**2).sqrt().clamp(max=1)
    return (1 - (radius[..., None] - torch.arange(BAND_COUNT, device=x.device)).abs()).clamp(min=0)
