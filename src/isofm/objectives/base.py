"""The interface of an objective, and the batch that it takes."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.flow.convention import STANDARD
from isofm.flow.sampling import get_endpoint, integrate
from isofm.flow.velocity import Velocity, evaluate_velocity
from isofm.nets import Network


class Batch(NamedTuple):
    """Examples in model space, with every random number that an update needs."""

    x0: Tensor
    x1: Tensor
    t: Tensor
    eps: Tensor
    uniform: Tensor
    """A uniform number for each row, for the objective's own random choices."""
    condition: Conditions
    mask: Tensor
    """False at the values of `x1` that are padding. It broadcasts to `x1`."""

    def slice_rows(self, rows: slice) -> "Batch":
        x0, x1, t, eps, uniform, condition, mask = self
        sliced = {name: values[rows] for name, values in condition.items()}
        return Batch(x0[rows], x1[rows], t[rows], eps[rows], uniform[rows], sliced, mask[rows])


class Objective(nn.Module, ABC):
    """Maps a batch to named losses, whose sum is minimized. It owns no optimizer.

    `forward` has static shapes and never synchronizes with the host, so it compiles and is captured as one
    graph for each phase.
    """

    def get_phase(self, seed: int) -> int:
        """Which variant of the losses the update with this seed computes."""
        return 0

    def get_running_state(self) -> dict[str, Tensor]:
        """The live tensors that `forward` updates, which a checkpoint must hold."""
        return {}

    @abstractmethod
    def forward(self, batch: Batch, progress: Tensor, phase: int) -> dict[str, Tensor]:
        """Scalar losses by name. `progress` is the completed fraction of the stage."""


class Student(nn.Module):
    """Noise -> samples, differentiably: Euler steps of `net` along `times`, as `Sampler` takes them."""

    def __init__(self, net: Network, times: tuple[float, ...], precision: str) -> None:
        super().__init__()
        self.net, self.times, self.precision = net, times, precision

    def forward(self, noise: Tensor, condition: Conditions) -> Tensor:
        velocity, start = bind_precision(self.net, self.precision), self.net.scale_noise(noise, self.times[0])
        return get_endpoint(integrate(velocity, start, self.times, "euler", condition, STANDARD))


def bind_precision(velocity: Velocity, precision: str) -> Velocity:
    """The velocity computed in "bfloat16" or "float32", with a float32 result."""

    def evaluate(x: Tensor, t: Tensor, condition: Conditions) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, precision == "bfloat16"):
            return evaluate_velocity(velocity, x, t, condition).float()

    return evaluate
