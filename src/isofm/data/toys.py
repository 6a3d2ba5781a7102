"""2D toy distributions, whose samples and trajectories can be plotted."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from isofm.data.storage import Array

POINT_COUNT = 20_000


def sample_toy_dataset(name: str, split: str) -> Array:
    """Return (POINT_COUNT, 2) float32 points. Each split has its own fixed seed."""
    points = TOYS[name](np.random.default_rng(int(split == "test")), POINT_COUNT)
    return np.stack([points.real, points.imag], axis=1).astype(np.float32)


# Points are complex numbers here, which makes a rotation one multiplication.


def _sample_noise(rng: Generator, count: int, std: float) -> Array:
    return std * (rng.standard_normal(count) + 1j * rng.standard_normal(count))


def _sample_gaussians(rng: Generator, count: int) -> Any:
    return 4 * np.exp(2j * np.pi * rng.integers(8, size=count) / 8) + _sample_noise(rng, count, 0.3)


def _sample_rare_modes(rng: Generator, count: int) -> Any:
    mode = rng.choice(5, size=count, p=[0.6, 0.25, 0.1, 0.04, 0.01])
    return 4 * np.exp(2j * np.pi * mode / 5) + _sample_noise(rng, count, 0.3)


def _sample_moons(rng: Generator, count: int) -> Any:
    upper = np.exp(1j * np.pi * rng.random(count)) - (0.5 + 0.25j)
    return 2 * upper * rng.choice([-1, 1], size=count) + _sample_noise(rng, count, 0.15)


def _sample_spirals(rng: Generator, count: int) -> Any:
    radius = np.sqrt(rng.random(count))  # the square root spreads points evenly along an arm
    return 4 * radius * np.exp(3j * np.pi * radius) * rng.choice([-1, 1], size=count) + _sample_noise(
        rng, count, 0.1
    )


def _sample_checkerboard(rng: Generator, count: int) -> Any:
    column = rng.integers(4, size=count)
    row = 2 * rng.integers(2, size=count) + column % 2
    return 2 * (column + rng.random(count) - 2) + 2j * (row + rng.random(count) - 2)


TOYS: dict[str, Callable[[Generator, int], Array]] = {
    "gaussians": _sample_gaussians,
    "moons": _sample_moons,
    "spirals": _sample_spirals,
    "checkerboard": _sample_checkerboard,
    "rare-modes": _sample_rare_modes,
}
