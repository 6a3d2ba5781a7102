"""Data that is already in a model's own units."""

from torch import Tensor

from isofm.processors.base import DataProcessor


class IdentityProcessor(DataProcessor):
    """For a distilled module, whose training the data's statistics must not rescale."""

    def encode(self, examples: Tensor) -> Tensor:
        return examples.float()

    def decode(self, x: Tensor) -> Tensor:
        return x
