"""A gated MLP over the temporal frequencies of a sequence."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.nets.architecture import Architecture
from isofm.nets.base import Network
from isofm.nets.layers import ConditionEmbedding, init_zero, normalize


def get_dct_matrix(length: int) -> Tensor:
    """The orthonormal DCT-II: (frequency, timestep)."""
    index = torch.arange(length, dtype=torch.float32)
    return F.normalize(torch.cos(math.pi / length * index[:, None] * (index + 0.5)), dim=1)


class SwiGLUBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(normalize(x)).chunk(2, dim=1)
        return x + self.down(F.silu(gate) * value)


class SequenceMLP(Network):
    """Takes sequences (B, L, C).

    The DCT nearly decorrelates a smooth or stationary sequence. So a gain for each frequency and channel
    removes most of the noise, and the hidden layers are left with the few components that vary.
    """

    prefers_bfloat16 = False

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        size, width = math.prod(architecture.shape), architecture.width
        self.dct = nn.Buffer(get_dct_matrix(architecture.shape[0]), persistent=False)
        self.embedding = ConditionEmbedding(architecture, width // 2)
        self.stem = nn.Linear(size + width // 2, width)
        # The embedding is narrow, so the condition also enters at full width.
        condition_size = architecture.condition_size
        self.vector = nn.Linear(condition_size + 1, width, bias=False) if condition_size else None
        self.blocks = nn.Sequential(*(SwiGLUBlock(width) for _ in range(architecture.depth)))
        self.head = init_zero(nn.Linear(width, size))
        self.gate = init_zero(nn.Linear(width // 2, 2 * size))

    def get_muon_parameters(self) -> list[Tensor]:
        return [weight for weight in self.blocks.parameters() if weight.ndim == 2 and weight.requires_grad]

    def forward(
        self, x: Tensor, t: Tensor, condition: Conditions | None = None, h: Tensor | None = None
    ) -> Tensor:
        embedding = self.embedding(t, condition, h)
        spectrum = F.linear(x.mT, self.dct)
        hidden = self.stem(torch.cat([spectrum.flatten(1), embedding], dim=1))
        if self.vector is not None and condition:
            hidden = hidden + self.vector(condition["vector"])
        gain, skip = self.gate(embedding).chunk(2, dim=1)
        velocity = self.head(normalize(self.blocks(hidden))) * (1 + gain) + skip * spectrum.flatten(1)
        return (velocity.view_as(spectrum) @ self.dct).mT.float()
