"""All the condition encoders of one model."""

from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from isofm.conditions.base import ConditionEncoder, Conditions, get_image_key
from isofm.conditions.clusters import ClusterEncoder
from isofm.conditions.image import CameraEncoder, ImageEncoder
from isofm.conditions.label import LabelEncoder
from isofm.conditions.state import StateEncoder
from isofm.conditions.text import PipelineTextEncoder, SentenceEncoder, TextConfig, TextEncoder
from isofm.conditions.vector import RawVectorEncoder, VectorEncoder
from isofm.data import Dataset, Schema
from isofm.data.storage import Array


class ConditionEncoders(nn.Module):
    """One encoder for each conditioning input: "label", "vector", "text", and "image_0" on."""

    def __init__(
        self,
        schema: Schema,
        cluster_count: int = 0,
        text: TextConfig | None = None,
        *,
        scales_vector: bool = True,
    ) -> None:
        super().__init__()
        if cluster_count:
            self.label: LabelEncoder = ClusterEncoder(cluster_count, channels=schema.image_shape[2])
        elif schema.classes:
            self.label = LabelEncoder(len(schema.classes))
        if schema.condition_size and schema.recording:
            self.vector: ConditionEncoder = StateEncoder(schema.recording)
        elif schema.condition_size:
            self.vector = (VectorEncoder if scales_vector else RawVectorEncoder)(schema.condition_size)
        if text:
            self.text: TextEncoder = PipelineTextEncoder(text) if text.is_pipeline else SentenceEncoder(text)
        for index, image in enumerate(schema.condition_images):
            self.add_module(
                get_image_key(index), (CameraEncoder if schema.recording else ImageEncoder)(image)
            )

    def items(self) -> Iterator[tuple[str, ConditionEncoder]]:
        return cast(Iterator[tuple[str, ConditionEncoder]], self.named_children())

    def fit(self, data: Dataset) -> None:
        for _, encoder in self.items():
            encoder.fit(data)

    def extract_values(self, data: Dataset, device: torch.device | None = None) -> dict[str, Array]:
        """Each condition's value for every example of `data`, not yet encoded."""
        return {name: encoder.extract_values(data, device) for name, encoder in self.items()}

    def encode(self, values: Mapping[str, Tensor | None]) -> Conditions:
        """Encode the conditions that are given."""
        given = ((name, encoder, values.get(name)) for name, encoder in self.items())
        return {name: encoder.encode(rows) for name, encoder, rows in given if rows is not None}

    def get_null(self, device: torch.device) -> Conditions:
        """The null row of every condition. Dropout is joint, so guidance has a single null."""
        return {name: encoder.null.to(device) for name, encoder in self.items()}

    def sample_priors(self, noise: Tensor) -> Conditions:
        """The latent conditions, which follow from the noise."""
        sampled = {name: encoder.sample_prior(noise) for name, encoder in self.items()}
        return {name: rows for name, rows in sampled.items() if rows is not None}
