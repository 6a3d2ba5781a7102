"""A residual perceptron for vectors, and for anything small enough to flatten."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.nets.architecture import Architecture
from isofm.nets.base import Network
from isofm.nets.layers import ConditionEmbedding, SkipGate, init_zero


class MLP(Network):
    prefers_bfloat16 = False  # it gains no speed, and users of vectors need the precision

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        size, width = math.prod(architecture.shape), architecture.width
        embedding_width = width // 2
        self.embedding = ConditionEmbedding(architecture, embedding_width)
        self.stem = nn.Linear(size, width)
        self.modulation = nn.Linear(embedding_width, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(architecture.depth))
        self.head = init_zero(nn.Linear(width, size))
        self.skip_gate = SkipGate(embedding_width)

    def forward(
        self, x: Tensor, t: Tensor, condition: Conditions | None = None, h: Tensor | None = None
    ) -> Tensor:
        embedding = self.embedding(t, condition, h)
        hidden = self.stem(x.flatten(1)) + self.modulation(embedding)
        for layer in self.layers:
            hidden = hidden + F.silu(layer(hidden))
        return self.skip_gate(self.head(hidden).view_as(x), x, embedding)
