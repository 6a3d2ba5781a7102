"""Random sampling for the penalty: lookahead step sizes and row subsets."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from isofm.utils.errors import IsofmError

type Lookahead = str | float | Distribution


def sample_uniform(shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Sample from U[0, 1).

    Args:
        shape: The output shape.
        device: The output device.
        generator: A generator on any device, or None for the global RNG.

    Returns:
        A tensor of `shape` on `device`.
    """
    generator_device = device if generator is None else generator.device
    return torch.rand(shape, device=generator_device, generator=generator).to(device)


def sample_lookahead(
    lookahead: Lookahead, count: int, device: torch.device, generator: torch.Generator | None = None
) -> Tensor:
    """Sample lookahead step sizes eps.

    Args:
        lookahead: "lognormal" for log eps ~ N(-1.5, 0.8^2), "beta" for Beta(2, 5), a positive constant, or a
            scalar distribution.
        count: The number of samples.
        device: The output device.
        generator: A generator on any device, or None for the global RNG.

    Returns:
        eps, (count,), not yet clamped to the remaining time 1 - t.
    """
    generator_device = device if generator is None else generator.device
    match lookahead:
        case "lognormal":
            eps = torch.randn(count, device=generator_device, generator=generator).mul(0.8).sub(1.5).exp()
        case "beta":  # Beta(2, 5) is the second smallest of six uniform numbers
            eps = sample_uniform((count, 6), generator_device, generator).sort().values[:, 1]
        case int() | float() if lookahead > 0:
            eps = torch.full((count,), float(lookahead), device=device)
        case Distribution() if not lookahead.batch_shape + lookahead.event_shape:
            # Distribution.sample takes no generator, so seed a fork of the global RNG from `generator`.
            with torch.random.fork_rng(devices=[], enabled=generator is not None):
                if generator is not None:
                    seed = torch.randint(2**62, (), device=generator_device, generator=generator)
                    torch.default_generator.manual_seed(int(seed))
                eps = lookahead.sample((count,))
        case _:
            raise IsofmError(
                'lookahead must be "lognormal", "beta", a positive number or a scalar torch Distribution; '
                f"got {lookahead!r}."
            )
    return eps.to(device)


def sample_rows(importance: Tensor, count: int, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Select rows by systematic sampling, with probability proportional to `importance`.

    For any `values`, the expectation over `offset` of sum(weights * values[rows]) is sum(values).

    Args:
        importance: Positive, unnormalized sampling weights, (B,).
        count: The number of rows to select. A row may be selected more than once.
        offset: A uniform random scalar in [0, 1).

    Returns:
        The indices `rows`, (count,), and their importance-sampling `weights`, (count,).
    """
    expected_counts = importance * (count / importance.sum())
    sample_points = offset + torch.arange(count, device=importance.device, dtype=importance.dtype)
    rows = torch.searchsorted(expected_counts.cumsum(0), sample_points, right=True).clamp(
        max=importance.shape[0] - 1
    )
    return rows, 1 / expected_counts[rows]
