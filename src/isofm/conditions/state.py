"""The history of a recording's state, as features that a small network learns from quickly."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions.vector import VectorEncoder
from isofm.data import Dataset, Schema
from isofm.data.recording_layout import RecordingLayout

FOURIER_FREQUENCIES, FOURIER_BANDWIDTH = 64, 1.5
MAX_PAIRS = 128  # differences and products grow quadratically, so each group is omitted above this count


class StateEncoder(VectorEncoder):
    """Standardizes `compute_state_features`, and appends random Fourier features of them."""

    def __init__(self, layout: RecordingLayout) -> None:
        feature_count = _count_features(layout)
        super().__init__(feature_count)
        self.layout, self.size = layout, feature_count + 2 * FOURIER_FREQUENCIES
        self.frequencies = nn.Buffer(
            torch.randn(feature_count, FOURIER_FREQUENCIES) * FOURIER_BANDWIDTH / math.sqrt(feature_count)
        )

    def fit(self, data: Dataset) -> None:
        history = torch.from_numpy(self.extract_values(data))
        super().fit(replace(data, condition=compute_state_features(history, self.layout).numpy()))

    def encode(self, values: Tensor) -> Tensor:
        features = super().encode(compute_state_features(values, self.layout))[:, :-1]
        phases = features @ self.frequencies
        return F.pad(torch.cat([features, phases.sin(), phases.cos()], dim=1), (0, 1), value=1.0)


def get_vector_size(schema: Schema) -> int:
    """The size of the encoded condition vector, without its final 1."""
    if schema.recording is None or not schema.condition_size:
        return schema.condition_size
    return _count_features(schema.recording) + 2 * FOURIER_FREQUENCIES


def compute_state_features(history: Tensor, layout: RecordingLayout) -> Tensor:
    """(B, n_obs_steps * S) -> (B, F).

    The features are the latest state, with each angle as its sine and cosine; the differences between
    timesteps; the differences from each anchor to the other positions; and the products of the latest
    differences with each sine and cosine, whose linear combinations are those vectors in a rotated frame.
    """
    states = history.unflatten(1, (layout.n_obs_steps, layout.state_size))
    angle_indices = sorted(layout.angle_periods)
    linear_indices = [index for index in range(layout.state_size) if index not in angle_indices]
    anchors = sorted(set(layout.anchors.values()) & set(linear_indices))
    pairs = [(anchor, index) for anchor in anchors for index in linear_indices if index not in anchors]

    relative = []
    if linear_indices:
        positions = states[..., linear_indices]
        relative.append((positions[:, 1:] - positions[:, :-1]).flatten(1).float())
    if 0 < len(pairs) <= MAX_PAIRS:
        first, second = map(list, zip(*pairs, strict=True))
        relative.append((states[:, -1, first] - states[:, -1, second]).float())
    features = [states[:, -1, linear_indices].float()] * bool(linear_indices) + relative
    if angle_indices:
        radians = torch.tensor([2 * math.pi / layout.angle_periods[i] for i in angle_indices], device="cpu")
        angles = states[..., angle_indices].float() * radians
        direction = torch.cat([angles[:, -1].sin(), angles[:, -1].cos()], dim=1)
        features += [direction, (angles[:, 1:] - angles[:, :-1]).sin().flatten(1)]
        if 0 < direction.shape[1] * sum(part.shape[1] for part in relative) <= MAX_PAIRS:
            features.append((direction[:, :, None] * torch.cat(relative, dim=1)[:, None]).flatten(1))
    return torch.cat([part for part in features if part.shape[1]], dim=1)


def _count_features(layout: RecordingLayout) -> int:
    history = torch.zeros(1, layout.n_obs_steps * layout.state_size, device="cpu")
    return compute_state_features(history, layout).shape[1]
