"""The part of a schema that describes a recording's observations and action chunks."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

Period = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class RecordingLayout(BaseModel):
    """The state vector is the `states`, flattened and concatenated in the order of their sorted names.

    An example's condition is the last `n_obs_steps` state vectors, oldest first.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    n_obs_steps: PositiveInt
    n_action_steps: PositiveInt
    states: dict[str, tuple[PositiveInt, ...]] = {}
    """The shape of each observation that is not a camera, at one timestep."""
    cameras: dict[str, tuple[PositiveInt, PositiveInt, PositiveInt]] = {}
    """H, W, C of each camera's recorded frames, before any resizing."""
    angle_periods: dict[NonNegativeInt, Period] = {}
    """The period of each dimension of the state vector that wraps around."""
    anchors: dict[NonNegativeInt, NonNegativeInt] = {}
    """For each action dimension that is a setpoint, the dimension of the state vector that tracks it."""

    @property
    def state_size(self) -> int:
        return sum(map(math.prod, self.states.values()))

    def check_sizes(self, chunk_shape: tuple[int, ...], condition_size: int, camera_count: int) -> None:
        """Raise a `ValueError` unless this layout agrees with the other fields of its schema."""
        horizon, action_size = chunk_shape
        if (self.n_obs_steps * self.state_size, len(self.cameras)) != (condition_size, camera_count):
            raise ValueError("the observations do not match the conditions")
        if self.n_action_steps > horizon or max(self.anchors, default=0) >= action_size:
            raise ValueError(f"n_action_steps or an anchor is outside a chunk of shape {chunk_shape}")
        if max((*self.angle_periods, *self.anchors.values()), default=-1) >= self.state_size:
            raise ValueError(f"an angle or an anchor is outside the {self.state_size} state dimensions")
