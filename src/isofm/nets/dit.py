"""The diffusion transformer of Peebles and Xie (2023) with RMS norms, for images and sequences."""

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
    get_timestep_embedding,
    init_zero,
    modulate,
    patchify,
    unpatchify,
)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulation = init_zero(nn.Linear(width, 6 * width))
        self.attention_norm = nn.RMSNorm(width, eps=1e-6)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(embedding)[:, None].chunk(
            6, dim=2
        )
        x = x + gate * self.attention(modulate(self.attention_norm(x), shift, scale))
        return x + mlp_gate * self.mlp(modulate(self.mlp_norm(x), mlp_shift, mlp_scale))


class DiT(Network):
    """Takes images (B, C, H, W), a token to a patch, or sequences (B, L, C), a token to `patch` steps."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, shape, self.patch = architecture.width, architecture.shape, architecture.patch
        token_size = self.patch**2 * shape[0] if len(shape) == 3 else self.patch * shape[1]
        self.embedding = ConditionEmbedding(architecture, width, frequency_count=256)
        self.stack = ChannelStack(architecture)
        self.stem = nn.Linear(self.patch**2 * self.stack.channels if len(shape) == 3 else token_size, width)
        self.blocks = nn.ModuleList(Block(width, architecture.heads) for _ in range(architecture.depth))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.modulation = init_zero(nn.Linear(width, 2 * width))
        self.head = init_zero(nn.Linear(width, token_size))

    def forward(
        self, x: Tensor, t: Tensor, condition: Conditions | None = None, h: Tensor | None = None
    ) -> Tensor:
        embedding = self.embedding(t, condition, h)
        if x.ndim == 4:
            inputs = patchify(self.stack(x, condition).permute(0, 2, 3, 1), self.patch)
            patches = self._transform(inputs, embedding)
            return unpatchify(patches, self.patch, x.shape[2], x.shape[3]).permute(0, 3, 1, 2)
        _, length, channels = x.shape
        patches = F.pad(x, (0, 0, 0, -length % self.patch)).unflatten(1, (-1, 1, self.patch)).flatten(3)
        return self._transform(patches, embedding).unflatten(3, (-1, channels)).flatten(1, 3)[:, :length]

    def _transform(self, patches: Tensor, embedding: Tensor) -> Tensor:
        _, rows, columns, _ = patches.shape
        x = self.stem(patches.flatten(1, 2))
        index = torch.arange(rows * columns, device=x.device)
        axes = [
            get_timestep_embedding(position, x.shape[2] // 2, 1e-4, math.pi / 2)
            for position in (index // columns, index % columns)
        ]
        x = x + torch.cat(axes, dim=1)
        for block in self.blocks:
            x = block(x, embedding)
        shift, scale = self.modulation(embedding)[:, None].chunk(2, dim=2)
        tokens: Tensor = self.head(modulate(self.norm(x), shift, scale))
        return tokens.float().unflatten(1, (rows, columns))
