"""The interface of a condition encoder."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from isofm.data import Dataset
from isofm.data.storage import Array

Conditions = dict[str, Tensor]
"""A network's conditioning inputs by name, each with one row per example."""


def get_image_key(index: int) -> str:
    """The name of the input for `schema.condition_images[index]`."""
    return f"image_{index}"


class ConditionEncoder(nn.Module, ABC):
    """Encodes one condition. Whatever it fits is held in buffers, which are saved in the model file."""

    @property
    @abstractmethod
    def null(self) -> Tensor:
        """One encoded row, without a batch axis, that means "no condition"."""

    def fit(self, data: Dataset) -> None:
        """Estimate the buffers from `data`, in place."""

    @abstractmethod
    def extract_values(self, data: Dataset, device: torch.device | None = None) -> Array:
        """The value of this condition for each example of `data`, not yet encoded.

        A frozen network, if one is needed, runs on `device`.
        """

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """(B, ...) values -> the network's input."""

    def sample_prior(self, noise: Tensor) -> Tensor | None:
        """For a latent condition, which the user never gives, its encoded value for each row of `noise`."""
        return None
