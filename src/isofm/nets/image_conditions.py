"""The two ways in which a network takes condition images: as input channels, or as an embedding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions import Conditions, get_image_key
from isofm.nets.architecture import Architecture


class ChannelStack(nn.Module):
    """Appends the condition images to a grid's channels. A larger image is folded, so it loses no detail."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channels, *self.size = architecture.shape
        shapes = architecture.condition_images if architecture.stacks_images else ()
        self.factors = [math.ceil(max(shape[1] / self.size[0], shape[2] / self.size[1])) for shape in shapes]
        self.channels = channels + sum(
            shape[0] * factor**2 for shape, factor in zip(shapes, self.factors, strict=True)
        )

    def forward(self, x: Tensor, condition: Conditions | None) -> Tensor:
        if not self.factors:
            return x
        assert condition is not None
        stack = [x]
        for index, factor in enumerate(self.factors):
            image, size = condition[get_image_key(index)], tuple(factor * side for side in self.size)
            if image.shape[2:] != size:
                image = F.interpolate(image, size, mode="bicubic")
            stack.append(F.pixel_unshuffle(image, factor) if factor > 1 else image)
        return torch.cat(stack, 1)


class ImageEmbedding(nn.Module):
    """A small CNN, (B, C, H, W) -> (B, width). It flattens its last map, so that positions survive."""

    WIDTH, MAX_WIDTH, MAX_SIDE = 32, 64, 6

    def __init__(self, shape: tuple[int, int, int], width: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        stride = 4 if min(rows, columns) >= 48 else 2 if min(rows, columns) >= 2 else 1
        self.stem = nn.Conv2d(channels, self.WIDTH, stride, stride)
        channels, rows, columns = self.WIDTH, rows // stride, columns // stride
        self.layers = nn.ModuleList()
        while max(rows, columns) > self.MAX_SIDE:
            self.layers.append(nn.Conv2d(channels, self.MAX_WIDTH, 3, stride=2, padding=1))
            channels, rows, columns = self.MAX_WIDTH, (rows + 1) // 2, (columns + 1) // 2
        self.projection = nn.Linear(channels * rows * columns, width)
        for layer in (self.stem, *self.layers):  # no normalization, which would hide the brightness
            nn.init.kaiming_normal_(layer.get_parameter("weight"))

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for layer in self.layers:
            x = layer(F.silu(x))
        return self.projection(F.silu(x).flatten(1))
