"""A U-Net that spends nearly all of its time in wide, channels-last convolutions.

It works on patches from the start and normalizes each position over its channels, which costs
far less memory traffic than full-resolution layers with group norms.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.nets.architecture import Architecture
from isofm.nets.base import Network
from isofm.nets.image_conditions import ChannelStack
from isofm.nets.layers import (
    Attention,
    ConditionEmbedding,
    SkipGate,
    init_zero,
    modulate,
    normalize,
    patchify,
    unpatchify,
)

MIN_SIDE = 8


class Conv(nn.Conv2d):
    """A 3 x 3 convolution of (B, H, W, C)."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Block(nn.Module):
    def __init__(self, width: int, embedding_width: int, heads: int = 0) -> None:
        super().__init__()
        self.modulation = init_zero(nn.Linear(embedding_width, 2 * width))
        self.conv1 = Conv(width, width)
        self.conv2 = init_zero(Conv(width, width))
        self.attention = Attention(width, heads) if heads else None

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        shift, scale = self.modulation(embedding)[:, None, None].chunk(2, dim=3)
        x = x + self.conv2(F.silu(modulate(self.conv1(normalize(x)), shift, scale)))
        if self.attention is not None:
            x = x + self.attention(normalize(x).flatten(1, 2)).view_as(x)
        return x


class Level(nn.Module):
    """Down blocks and up blocks, and between them the inner levels at half the resolution."""

    def __init__(
        self, architecture: Architecture, width: int, embedding_width: int, size: tuple[int, int]
    ) -> None:
        super().__init__()
        inner_width = min(2 * width, 4 * architecture.width)
        inner_size = (math.ceil(size[0] / 2), math.ceil(size[1] / 2))
        inner = Level if max(inner_size) > MIN_SIDE else MidBlock
        self.down_blocks = nn.ModuleList(Block(width, embedding_width) for _ in range(architecture.depth))
        self.downsample = nn.Linear(4 * width, inner_width)
        self.inner = inner(architecture, inner_width, embedding_width, inner_size)
        self.upsample = nn.Linear(inner_width, 4 * width)
        self.up_blocks = nn.ModuleList(Block(width, embedding_width) for _ in range(architecture.depth))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for block in self.down_blocks:
            x = block(x, embedding)
        x = x + unpatchify(
            self.upsample(self.inner(self.downsample(patchify(x, 2)), embedding)), 2, x.shape[1], x.shape[2]
        )
        for block in self.up_blocks:
            x = block(x, embedding)
        return x


class MidBlock(nn.Module):
    def __init__(
        self, architecture: Architecture, width: int, embedding_width: int, size: tuple[int, int]
    ) -> None:
        super().__init__()
        self.position = nn.Parameter(nn.init.normal_(torch.empty(*size, width), std=0.02))
        count = architecture.depth + 2
        self.blocks = nn.ModuleList(Block(width, embedding_width, architecture.heads) for _ in range(count))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x = x + self.position.to(x.dtype)
        for block in self.blocks:
            x = block(x, embedding)
        return x


class UNet(Network):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        (channels, rows, columns), width = architecture.shape, architecture.width
        self.patch = architecture.patch
        embedding_width = max(128, 2 * width)
        size = (math.ceil(rows / self.patch), math.ceil(columns / self.patch))
        self.embedding = ConditionEmbedding(architecture, embedding_width)
        self.stack = ChannelStack(architecture)
        self.stem = Conv(self.patch**2 * self.stack.channels, width, bias=True)
        self.body = Level(architecture, width, embedding_width, size)
        self.head = init_zero(Conv(width, self.patch**2 * channels, bias=True))
        self.skip_gate = SkipGate(embedding_width)

    def forward(
        self, x: Tensor, t: Tensor, condition: Conditions | None = None, h: Tensor | None = None
    ) -> Tensor:
        embedding = self.embedding(t, condition, h)
        inputs = patchify(self.stack(x, condition).permute(0, 2, 3, 1), self.patch)
        patches = self.head(self.body(self.stem(inputs), embedding))
        output = unpatchify(patches, self.patch, x.shape[2], x.shape[3]).permute(0, 3, 1, 2)
        return self.skip_gate(output, x, embedding)
