"""Action chunks."""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from isofm.data import Dataset, Schema
from isofm.data.state_inference import MAX_LEVELS
from isofm.processors.array import ArrayProcessor
from isofm.processors.scaling import StandardScaler


class ActionProcessor(ArrayProcessor):
    """Models a setpoint as its offset from the state that tracks it, standardized at each timestep.

    Decoded actions stay within the recorded range, and a discrete dimension takes only its recorded values.
    Without the state, `encode` and `decode` standardize the absolute actions, which is what scores compare.
    """

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        assert schema.recording is not None
        action_size, self.layout = schema.shape[1], schema.recording
        self.offset_scaler = StandardScaler(math.prod(schema.shape))
        self.low, self.high = (nn.Buffer(torch.zeros(action_size, dtype=torch.float64)) for _ in range(2))
        self.is_discrete = nn.Buffer(torch.zeros(action_size, dtype=torch.bool))
        self.levels = nn.Buffer(torch.zeros(action_size, MAX_LEVELS, dtype=torch.float64))
        """The sorted values of each discrete dimension. The last is repeated to fill the row."""

    def fit(self, data: Dataset) -> Self:
        super().fit(data)
        condition = None if data.condition is None else torch.from_numpy(data.condition)
        offsets = torch.from_numpy(data.examples).double() - self._get_origin(condition)
        self.offset_scaler.fit(offsets.numpy(), "action")
        for index, column in enumerate(data.examples[:, 0].T):
            values = np.unique(column).astype(np.float64)
            self.low[index], self.high[index] = values[0], values[-1]
            self.is_discrete[index] = len(values) <= MAX_LEVELS
            if self.is_discrete[index]:
                self.levels[index] = torch.from_numpy(np.pad(values, (0, MAX_LEVELS - len(values)), "edge"))
        return self

    def encode_relative(self, examples: Tensor, vector: Tensor | None) -> Tensor:
        offsets = examples.double() - self._get_origin(vector)
        return self.offset_scaler.transform(offsets.flatten(1)).view(examples.shape)

    def decode_relative(self, x: Tensor, vector: Tensor | None) -> Tensor:
        offsets = self.offset_scaler.inverse_transform(x.cpu().flatten(1), torch.float64).view(x.shape)
        actions = (offsets + self._get_origin(vector)).maximum(self.low).minimum(self.high)
        nearest = (actions[..., None] - self.levels).abs().argmin(-1)
        actions = (
            self.levels.T.gather(0, nearest.flatten(0, 1)).view(x.shape).where(self.is_discrete, actions)
        )
        dtype: torch.dtype = getattr(torch, self.schema.dtype)
        return (actions if dtype.is_floating_point else actions.round()).to(dtype)

    def _get_origin(self, vector: Tensor | None) -> Tensor:
        """(B, 1, A): the latest value of each action dimension's anchor, or 0 if it has none."""
        anchors, dimensions = self.layout.anchors, range(self.schema.shape[1])
        if vector is None or not anchors:
            return torch.zeros((), dtype=torch.float64)
        state = nn.functional.pad(vector[:, -self.layout.state_size :], (1, 0)).double()
        return state[:, None, [anchors.get(index, -1) + 1 for index in dimensions]]
