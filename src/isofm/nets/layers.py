"""The layers that the networks share. Images are (B, H, W, C) inside a network: channels last."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions import Conditions, get_image_key
from isofm.nets.architecture import Architecture
from isofm.nets.image_conditions import ImageEmbedding


def init_zero[Layer: nn.Module](layer: Layer) -> Layer:
    """The layer with every parameter at zero, so that its branch initially contributes nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def get_timestep_embedding(
    position: Tensor, count: int, min_frequency: float, max_frequency: float
) -> Tensor:
    """The sinusoidal timestep embedding, at geometrically spaced frequencies: (N,) -> (N, count)."""
    frequencies = torch.linspace(
        math.log(min_frequency), math.log(max_frequency), count // 2, device=position.device
    ).exp()
    angles = position[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def normalize(x: Tensor) -> Tensor:
    """Zero mean and unit variance over the last axis."""
    if not torch.compiler.is_compiling():
        return F.layer_norm(x, x.shape[-1:])
    # The compiler turns layer_norm into a running variance, which is slow for so few channels.
    centered = x.float() - x.float().mean(-1, keepdim=True)
    return (centered * (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, x, 1 + scale)


def patchify(x: Tensor, patch: int) -> Tensor:
    """Move each patch x patch square into the channels, padding the far edges with zeros."""
    _, height, width, channels = x.shape
    if height % patch or width % patch:
        x = F.pad(x, (0, 0, 0, -width % patch, 0, -height % patch))
    squares = x.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3)
    return squares.reshape(*squares.shape[:3], patch * patch * channels)


def unpatchify(x: Tensor, patch: int, height: int, width: int) -> Tensor:
    """Undo `patchify` for an image that was height x width."""
    x = x.unflatten(3, (patch, patch, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return x if x.shape[1:3] == (height, width) else x[:, :height, :width]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class ConditionEmbedding(nn.Module):
    """The sum of the timestep, condition and jump-length embeddings, projected: (B, width)."""

    # Low frequencies keep the velocity smooth in t, which a finite difference along the path relies on.
    FREQUENCIES = (0.5, 30.0)

    def __init__(self, architecture: Architecture, width: int, frequency_count: int = 32) -> None:
        super().__init__()
        self.frequency_count = frequency_count
        self.time = nn.Linear(frequency_count, width)
        self.projection = nn.Linear(width, width)
        # As in the paper's DiT, unlabeled data has one class, and one more row stands for no label.
        self.null_label = architecture.clusters or architecture.classes
        self.label = nn.Embedding(max(self.null_label, 1) + 1, width)
        nn.init.normal_(self.label.weight, std=0.5)
        size = architecture.condition_size
        self.vector = nn.Linear(size + 1, width, bias=False) if size else None
        size = architecture.text_size
        self.text = nn.Linear(size + 1, width, bias=False) if size else None
        shapes = () if architecture.stacks_images else architecture.condition_images
        self.images = nn.ModuleList(ImageEmbedding(shape, width) for shape in shapes)
        self.jump = init_zero(nn.Linear(frequency_count, width, bias=False)) if architecture.jumps else None

    def embed_images(self, condition: Conditions) -> Conditions:
        """Replace each image that a CNN embeds by its embedding, which does not depend on the time."""
        condition = dict(condition)
        for index, cnn in enumerate(self.images):
            if condition[key := get_image_key(index)].ndim == 4:
                condition[key] = cnn(condition[key])
        return condition

    def forward(self, t: Tensor, condition: Conditions | None, h: Tensor | None) -> Tensor:
        condition = self.embed_images(condition or {})
        label = condition.get("label")
        embedding = self.time(get_timestep_embedding(t, self.frequency_count, *self.FREQUENCIES))
        embedding = embedding + (self.label.weight[self.null_label] if label is None else self.label(label))
        if self.vector is not None:
            embedding = embedding + self.vector(condition["vector"])
        if self.text is not None:
            embedding = embedding + self.text(condition["text"])
        for index in range(len(self.images)):
            embedding = embedding + condition[get_image_key(index)]
        if self.jump is not None:
            h = torch.zeros_like(t) if h is None else h
            embedding = embedding + self.jump(
                get_timestep_embedding(h, self.frequency_count, *self.FREQUENCIES)
            )
        return F.silu(self.projection(F.silu(embedding)))


class SkipGate(nn.Module):
    """Adds a learned multiple of the input, so that noise need not pass through the network's bottleneck."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = init_zero(nn.Linear(width, 2))

    def forward(self, output: Tensor, x: Tensor, embedding: Tensor) -> Tensor:
        gain, skip = self.gate(embedding).float().reshape(-1, 2, *[1] * (x.ndim - 1)).unbind(1)
        return torch.addcmul(skip * x, output.float(), 1 + gain)
