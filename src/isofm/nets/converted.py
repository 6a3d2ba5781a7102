"""A network with a convention of its own, as a velocity with noise at t = 0."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from isofm.conditions import Conditions
from isofm.flow.convention import Convention
from isofm.flow.diffusion import NoiseSchedule, as_velocity, get_state_scale
from isofm.nets.base import Network

MIN_DIFFUSION_START = 0.3  # earlier, a noise predictor's errors are magnified by 1 / t


class ConvertedNetwork(Network):
    is_stochastic = True
    is_pretrained = True
    has_condition_embedding = False

    def __init__(self, inner: Network, convention: Convention | NoiseSchedule) -> None:
        super().__init__()
        self.inner, self.convention = inner, convention

    def forward(self, x: Tensor, t: Tensor, condition: Conditions | None = None) -> Tensor:
        return as_velocity(self.inner, self.convention)(x, t, condition)

    def create_student(self) -> Self:
        """A student's prediction is not clipped, which would block its gradients."""
        student = self.clone()
        if isinstance(self.convention, NoiseSchedule):
            student.convention = replace(self.convention, clip=None)
        return student

    def get_shared_parameters(self) -> list[Tensor]:
        return self.inner.get_shared_parameters()

    def get_start_time(self) -> float:
        return float(self.convention.get_times()[-1]) if isinstance(self.convention, NoiseSchedule) else 0.0

    def scale_noise(self, noise: Tensor, t: float) -> Tensor:
        """A diffusion model's first input is the noise itself, as in its own pipeline."""
        if isinstance(self.convention, NoiseSchedule):
            return get_state_scale(t) * noise
        return super().scale_noise(noise, t)

    def get_student_times(self, start: float, steps: int) -> tuple[float, ...]:
        """For a diffusion model, equally spaced timesteps, which a DDIM scheduler can repeat exactly."""
        if not isinstance(self.convention, NoiseSchedule):
            return self.inner.get_student_times(start, steps)
        times = self.convention.get_times()
        stride = max(1, int((times >= max(start, MIN_DIFFUSION_START)).sum()) // steps)
        return (*times[torch.arange(steps * stride - 1, -1, -stride)].tolist(), 1.0)
