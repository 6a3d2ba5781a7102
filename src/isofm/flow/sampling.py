"""ODE solvers that integrate a velocity from noise to data: one loop, and one step rule per solver."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from isofm.flow.checks import check_integer
from isofm.flow.convention import STANDARD, Convention
from isofm.flow.velocity import Condition, Velocity, disable_gradients, evaluate_velocity, promote_to_float32
from isofm.utils.errors import IsofmError

type VectorField = Callable[[Tensor, float], Tensor]


def _step_euler(v: VectorField, x: Tensor, t: float, end: float) -> Tensor:
    return x + (end - t) * v(x, t)


def _step_midpoint(v: VectorField, x: Tensor, t: float, end: float) -> Tensor:
    t_middle = (t + end) / 2
    return x + (end - t) * v(_step_euler(v, x, t, t_middle), t_middle)


def _step_heun(v: VectorField, x: Tensor, t: float, end: float) -> Tensor:
    v_start = v(x, t)
    return x + (end - t) / 2 * (v_start + v(x + (end - t) * v_start, end))


class _AdamsBashforth:
    """The two-step rule: it extrapolates the previous and the current velocity to the middle of the step."""

    previous: tuple[Tensor, float] | None = None

    def __call__(self, v: VectorField, x: Tensor, t: float, end: float) -> Tensor:
        slope = current = v(x, t)
        if self.previous is not None:
            v_previous, t_previous = self.previous
            slope = current + (end - t) / (2 * (t - t_previous)) * (current - v_previous)
        self.previous = current, t
        return x + (end - t) * slope


EVALUATIONS_PER_STEP = {"euler": 1, "adams-bashforth": 1, "midpoint": 2, "heun": 2}


def sample(
    velocity: Velocity,
    noise: Tensor,
    steps: int = 2,
    *,
    solver: str = "euler",
    times: Sequence[float] | Tensor | None = None,
    condition: Condition = None,
    convention: Convention = STANDARD,
) -> Tensor:
    """Solve dx/dt = v(x, t) from `noise`, without gradients.

    Args:
        velocity: A callable of (x, t), or of (x, t, condition). Put a module in eval mode first.
        noise: The initial state, (B, ...). The model receives x in this dtype; t and the solver state are
            at least float32.
        steps: The number of equal steps.
        solver: "euler" (first order), "adams-bashforth" (second order, one evaluation per step), or
            "midpoint" or "heun" (second order, two evaluations per step).
        times: The time grid in model time, including both endpoints. Overrides `steps`.
        condition: Passed to `velocity`.
        convention: The model's time direction, time scale and prediction target.

    Returns:
        The samples, with the shape and dtype of `noise`.
    """
    grid = make_time_grid(steps, times, convention)
    with disable_gradients():
        return get_endpoint(integrate(velocity, noise, grid, solver, condition, convention)).to(noise.dtype)


def trajectory(
    velocity: Velocity,
    noise: Tensor,
    steps: int = 2,
    *,
    solver: str = "euler",
    times: Sequence[float] | Tensor | None = None,
    condition: Condition = None,
    convention: Convention = STANDARD,
) -> Tensor:
    """Solve dx/dt = v(x, t) from `noise`, without gradients, and keep every state.

    Args:
        velocity: A callable of (x, t), or of (x, t, condition). Put a module in eval mode first.
        noise: The initial state, (B, ...).
        steps, solver, times, condition, convention: As in `sample`.

    Returns:
        The states at the grid points, starting with `noise`: (steps + 1, B, ...), in the dtype of `noise`.
    """
    grid = make_time_grid(steps, times, convention)
    with disable_gradients():
        path = integrate(velocity, noise, grid, solver, condition, convention)
        return torch.stack([x.to(noise.dtype) for x in path])


def make_time_grid(
    steps: int, times: Sequence[float] | Tensor | None = None, convention: Convention = STANDARD
) -> list[float]:
    """Build the uniform grid i / steps, or validate `times` and convert it to progress.

    Args:
        steps: The number of equal steps. Ignored if `times` is given.
        times: The time grid in model time, including both endpoints.
        convention: The direction and scale of `times`.

    Returns:
        Strictly increasing progress values between noise (0) and data (1).
    """
    if times is None:
        steps = check_integer("steps", steps, minimum=1)
        return [step / steps for step in range(steps + 1)]
    model_times = [float(t) for t in times]
    grid = [convention.to_progress(t) for t in model_times]
    if len(grid) < 2 or not all(0 <= t < end <= 1 for t, end in pairwise(grid)):
        noise_time, data_time = convention.to_model_time(0.0), convention.to_model_time(1.0)
        raise IsofmError(
            f"times must be two or more strictly monotonic values from noise at {noise_time:g} toward data "
            f"at {data_time:g}; got {model_times}. For another direction or scale, pass convention=."
        )
    return grid


def integrate(
    velocity: Velocity,
    noise: Tensor,
    grid: Sequence[float],
    solver: str,
    condition: Condition,
    convention: Convention,
) -> Iterator[Tensor]:
    """Run the sampling loop for dx/dt = v(x, t). It is differentiable unless the caller disables gradients.

    Args:
        velocity: A callable of (x, t), or of (x, t, condition).
        noise: The initial state, (B, ...).
        grid: Progress values from `make_time_grid`.
        solver, condition, convention: As in `sample`.

    Yields:
        The state at each point of `grid`, (B, ...), in at least float32.
    """
    check_solver(solver)
    step_rules: dict[str, Callable[[VectorField, Tensor, float, float], Tensor]] = {
        "euler": _step_euler,
        "adams-bashforth": _AdamsBashforth(),
        "midpoint": _step_midpoint,
        "heun": _step_heun,
    }

    def evaluate_field(x: Tensor, t: float) -> Tensor:
        time_shape = x.shape[:1]
        output = evaluate_velocity(
            velocity, x.to(noise.dtype), x.new_full(time_shape, convention.to_model_time(t)), condition
        )
        return convention.to_velocity(output, x, x.new_full(time_shape, t))

    x = promote_to_float32(noise)
    yield x
    for t, end in pairwise(grid):
        # The velocity of a data prediction is undefined at t = 1, where Heun's method evaluates it.
        is_singular = solver == "heun" and end == 1 and convention.predicts == "data"
        x = step_rules["midpoint" if is_singular else solver](evaluate_field, x, t, end)
        yield x


def check_solver(solver: str) -> None:
    """Raise `IsofmError` unless `solver` names a step rule."""
    if solver not in EVALUATIONS_PER_STEP:
        raise IsofmError(f"Unknown solver {solver!r}. Choose from {', '.join(EVALUATIONS_PER_STEP)}.")


def get_endpoint(path: Iterator[Tensor]) -> Tensor:
    """Consume a path, keeping only one state in memory.

    Args:
        path: The states from `integrate`.

    Returns:
        The last state, (B, ...).
    """
    return deque(path, maxlen=1).pop()


def generate_noise(seed: int, start: int, count: int, shape: Sequence[int]) -> Tensor:
    """Generate a slice of the infinite sequence of standard normal rows that `seed` defines.

    A row depends only on the seed, its index and its shape, not on the batch size or the device.

    Args:
        seed: A non-negative integer.
        start: The index of the first row.
        count: The number of rows.
        shape: The shape of one row.

    Returns:
        The noise, (count, *shape), in float32 on the CPU.
    """
    if seed < 0:
        raise IsofmError(f"seed must be non-negative; got {seed}.")
    block_size = max(1, 4096 // math.prod(shape))  # small rows share a stream, to amortize its initialization
    first_block, offset = divmod(start, block_size)
    blocks = np.empty((math.ceil((offset + count) / block_size), block_size, *shape), np.float32)
    for index, block in enumerate(blocks, first_block):
        stream = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))
        stream.standard_normal(dtype=np.float32, out=block)
    return torch.from_numpy(blocks).flatten(0, 1)[offset : offset + count]
