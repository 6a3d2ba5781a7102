"""Segmentation maps."""

import torch
from torch import Tensor, nn

from isofm.data import Schema
from isofm.processors.base import DataProcessor


class SegmentationProcessor(DataProcessor):
    """A channel for each category, 1 where a pixel has it and -1 elsewhere. Decoding takes the argmax."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.ids = nn.Buffer(torch.tensor(schema.category_ids), persistent=False)

    @property
    def model_shape(self) -> tuple[int, ...]:
        return len(self.schema.category_ids), *self.schema.image_shape[:2]

    def encode(self, examples: Tensor) -> Tensor:
        is_category = self.schema.to_channels_last(examples).long() == self.ids.to(examples.device)
        return 2 * is_category.permute(0, 3, 1, 2).float() - 1

    def decode(self, x: Tensor) -> Tensor:
        ids = self.ids.to(x.device)[x.argmax(1)[..., None]]
        dtype: torch.dtype = getattr(torch, self.schema.dtype)
        return self.schema.from_channels_last(ids).to(dtype).contiguous()
