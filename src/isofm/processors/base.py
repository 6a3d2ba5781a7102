"""The interface of a data processor."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from isofm.data import Dataset, Schema
from isofm.data.storage import Array

Space = Literal["grid", "sequence", "vector"]


class DataProcessor(nn.Module, ABC):
    """Maps examples to model space, which is float32 of about unit scale, and back.

    Its settings are the schema. Whatever it fits is held in buffers, which are saved in the model file.
    """

    is_pixel_space: ClassVar[bool] = False
    """Whether model space is an image in [-1, 1], which can be flipped and passed to a feature network."""
    is_stochastic: ClassVar[bool] = False
    """Whether `encode_for_training` draws random numbers, so that its result cannot be cached."""
    category_sizes: tuple[int, ...] = ()
    """The lengths of the one-hot vectors with which model space ends."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema

    @property
    def model_shape(self) -> tuple[int, ...]:
        """One example as networks see it: (C, H, W) for a grid, (L, C) for a sequence."""
        return self.schema.shape

    @property
    def space(self) -> Space:
        spaces: dict[int, Space] = {3: "grid", 2: "sequence"}
        return spaces.get(len(self.model_shape), "vector")

    def fit(self, data: Dataset) -> Self:
        """Estimate the buffers from `data`, in place. Buffers from a fine-tuned parent keep their map."""
        return self

    def get_bounds(self) -> Tensor:
        """The lowest and highest values that `decode` keeps, stacked. Each broadcasts to `model_shape`."""
        return torch.tensor([-torch.inf, torch.inf])

    def precompute_latents(self, data: Dataset, device: torch.device) -> Array | None:
        """Every example in model space, if encoding is too slow to repeat for each batch."""
        return None

    def get_frozen_modules(self) -> list[nn.Module]:
        """The pretrained networks that it calls, which are not part of the model file."""
        return []

    @abstractmethod
    def encode(self, examples: Tensor) -> Tensor:
        """(B, *schema.shape) in the user's units -> (B, *model_shape)."""

    def encode_for_training(
        self, examples: Tensor, vector: Tensor | None, rng: np.random.Generator, *, masks_cells: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """As `encode_relative`, with inputs that, if `masks_cells`, give a random subset of the values."""
        return self.encode_relative(examples, vector), {}

    @abstractmethod
    def decode(self, x: Tensor) -> Tensor:
        """(B, *model_shape) -> (B, *schema.shape) in the user's units and dtype."""

    def encode_relative(self, examples: Tensor, vector: Tensor | None) -> Tensor:
        """`encode`, given the examples' condition vectors in the user's units."""
        return self.encode(examples)

    def decode_relative(self, x: Tensor, vector: Tensor | None) -> Tensor:
        """The inverse of `encode_relative`."""
        return self.decode(x)
