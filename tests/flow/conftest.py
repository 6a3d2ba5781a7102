"""Velocity fields with closed forms, and a small network."""

import pytest
import torch
from torch import nn

from isofm import Convention


class Mixture:
    """The exact flow-matching field from N(0, I) to an equal mixture of N(mean, std^2 I), in float64."""

    def __init__(self, means, std):
        self.means, self.std = torch.tensor(means, dtype=torch.float64), std

    def compute_components(self, x, t):
        """Return each component's density (B, K), velocity (B, K, D) and variance of x1 - x0 given x."""
        t = t[:, None, None]
        variance = (1 - t) ** 2 + (t * self.std) ** 2
        offset = x[:, None] - t * self.means
        density = ((-(offset**2) / (2 * variance)).exp() / (2 * torch.pi * variance).sqrt()).prod(2)
        velocities = self.means + (t * self.std**2 - (1 - t)) / variance * offset
        return density / len(self.means), velocities, self.std**2 / variance

    def __call__(self, x, t):
        density, velocities, _ = self.compute_components(x, t)
        return (density[..., None] * velocities).sum(1) / density.sum(1, keepdim=True)

    def compute_acceleration(self, x, t):
        """Dv/Dt, by forward-mode differentiation."""
        return torch.func.jvp(self, (x, t.clone()), (self(x, t), torch.ones_like(t)))[1]


class Net(nn.Module):
    """A small class-conditional MLP, with optional hidden layers `middle`."""

    def __init__(self, size=4, *middle):
        super().__init__()
        self.label = nn.Embedding(4, 16)
        self.first, self.middle, self.last = (
            nn.Linear(size + 1, 16),
            nn.Sequential(*middle),
            nn.Linear(16, size),
        )

    def forward(self, x, t, y=None):
        h = self.first(torch.cat([x, t[:, None].to(x.dtype)], 1))
        return self.last(self.middle(torch.tanh(h if y is None else h + self.label(y))))


@pytest.fixture
def mixture():
    return Mixture([[-1.5, 0.0], [1.0, 1.0], [0.5, -1.0]], std=0.5)


@pytest.fixture
def gaussian():
    """A single Gaussian, whose paths are x(t) = t mean + sqrt((1 - t)^2 + t^2 std^2) x(0)."""
    return Mixture([[1.0, -2.0]], std=0.4)


@pytest.fixture
def make_net():
    return Net


@pytest.fixture(
    params=[
        (1, 1000, "velocity"),
        (1, 1, "velocity"),
        (0, 999, "velocity"),
        (0, 1, "data"),
        (1, 1000, "data"),
    ],
    ids=str,
)
def converted_mixture(request, mixture):
    """The mixture's field in another convention: (velocity, convention, map from progress to model time)."""
    noise_at, scale, predicts = request.param

    def velocity(x, time):
        t = 1 - time / scale if noise_at else time / scale
        if predicts == "data":
            return x + (1 - t[:, None]) * mixture(x, t)
        return -mixture(x, t) if noise_at else mixture(x, t)

    return velocity, Convention(*request.param), lambda t: (1 - t if noise_at else t) * scale
