"""Conversion from other libraries' time directions, time scales and prediction targets."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from isofm.flow.velocity import broadcast_rows, promote_to_float32
from isofm.utils.errors import IsofmError


@dataclass(frozen=True)
class Convention:
    """A model's time direction, time scale and prediction target.

    Attributes:
        noise_at: 0 if the model's time runs from noise to data, 1 if it runs from data to noise.
        time_scale: The model's time lies in [0, time_scale].
        predicts: "velocity" for dx / d(t / time_scale), or "data" for the clean example.

    Stable Diffusion 3 is `Convention(noise_at=1, time_scale=1000)`: it predicts noise - data.
    """

    noise_at: Literal[0, 1] = 0
    time_scale: float = 1
    predicts: Literal["velocity", "data"] = "velocity"

    def __post_init__(self) -> None:
        if self.noise_at not in (0, 1):
            raise IsofmError(f"noise_at must be 0 or 1; got {self.noise_at!r}. time_scale sets the range.")
        if not self.time_scale > 0:
            raise IsofmError(f"time_scale must be positive; got {self.time_scale}. noise_at=1 reverses time.")
        if self.predicts not in ("velocity", "data"):
            raise IsofmError(f'predicts must be "velocity" or "data"; got {self.predicts!r}.')

    def to_progress[Time: (float, Tensor)](self, t: Time) -> Time:
        """Convert model time to progress: t / time_scale, or 1 minus that if `noise_at` is 1.

        Args:
            t: Model time, a float or a tensor of any shape.

        Returns:
            The fraction of the path from noise (0) to data (1), shaped like `t`.
        """
        return 1 - t / self.time_scale if self.noise_at else t / self.time_scale

    def to_model_time[Time: (float, Tensor)](self, progress: Time) -> Time:
        """Convert progress to model time: the inverse of `to_progress`.

        Args:
            progress: The fraction of the path from noise (0) to data (1), a float or a tensor of any shape.

        Returns:
            Model time in [0, time_scale], shaped like `progress`.
        """
        return (1 - progress if self.noise_at else progress) * self.time_scale

    def to_velocity(self, output: Tensor, x: Tensor, progress: Tensor) -> Tensor:
        """Convert a model output to dx / d(progress).

        A data prediction becomes (output - x) / (1 - progress). A velocity is negated if `noise_at` is 1.

        Args:
            output: The model output at `x`, (B, ...).
            x: The model input, (B, ...).
            progress: The progress of each row, (B,).

        Returns:
            The velocity, (B, ...), in at least float32.
        """
        if self.predicts == "data":
            return (promote_to_float32(output) - x) / broadcast_rows((1 - progress).clamp(min=1e-6), x)
        return -promote_to_float32(output) if self.noise_at else promote_to_float32(output)


STANDARD = Convention()
