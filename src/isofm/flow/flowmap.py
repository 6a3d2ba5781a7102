"""Flow maps: u(x, t, h) is the mean velocity over a jump from t to t + h, and at h = 0 the velocity itself.

Training enforces self-consistency: one jump equals two jumps of half the length (Frans et al., 2025). That
target needs no Jacobian, so any attention kernel works. A conditional map is `u(x, t, h, condition)`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import torch
from torch import Tensor

from isofm.flow.checks import check_times
from isofm.flow.lookahead import sample_uniform
from isofm.flow.replay import RNGState, replay_rng_state
from isofm.flow.sampling import make_time_grid, sample
from isofm.flow.velocity import (
    Condition,
    Velocity,
    broadcast_rows,
    evaluate_velocity,
    get_condition_tensors,
    promote_to_float32,
)
from isofm.utils.errors import IsofmError
from isofm.utils.torch_private import tree_map_only

JUMP_ROWS = slice(None, None, 4)  # every fourth row learns a jump; the others learn the velocity
MIN_JUMP_LENGTH = 1 / 16  # shorter half-jumps use h = 0, the base case of the self-consistency recursion


def map_loss(
    u: Velocity,
    x: Tensor,
    t: Tensor,
    target: Tensor,
    *,
    condition: Condition = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Compute the complete training loss of a flow map, which replaces the flow-matching loss.

    Three rows in four regress u(x, t, 0) on `target`. The others regress u(x, t, h), for a random h, on

        (u(x, t, h / 2) + u(x + h / 2 u(x, t, h / 2), t + h / 2, h / 2)) / 2

    computed without gradients. In a training loop:

        loss = map_loss(model, x_t, t, x1 - x0, condition=y)

    Args:
        u: A callable of (x, t, h), or of (x, t, h, condition), with `h` of shape (B,).
        x: Points on the paths from noise to data, (B, ...).
        t: Their times, (B,), from noise at 0 to data at 1.
        target: The flow-matching target, (B, ...).
        condition: A tensor, or a tuple or dict of tensors, each (B, ...).
        generator: The random number generator for the jump lengths.

    Returns:
        The mean squared error, a scalar in at least float32.
    """
    check_times(t, x, 1, "Normalize t to [0, 1], and rescale it inside u.")
    if target.shape != x.shape:
        raise IsofmError(f"target must be shaped like x, {tuple(x.shape)}; got {tuple(target.shape)}.")
    get_condition_tensors(condition, len(x))
    h = sample_jump_lengths(t, sample_uniform(t.shape, t.device, generator))
    rng_state = RNGState(x.device)
    output = evaluate_velocity(bind_jump_length(u, h), x, t, condition)
    return compute_map_error(u, x, t, h, output, target, condition, replay_rng_state(u, rng_state))


def compute_map_error(
    u: Velocity,
    x: Tensor,
    t: Tensor,
    h: Tensor,
    output: Tensor,
    target: Tensor,
    condition: Condition,
    target_context: AbstractContextManager[object] | None = None,
) -> Tensor:
    """Compute mean (output - targets)^2, with the targets from `compute_jump_targets`.

    Args:
        u: The flow map.
        x: Points on the paths, (B, ...).
        t: Their times, (B,).
        h: Jump lengths from `sample_jump_lengths`, (B,).
        output: u(x, t, h), with gradients, (B, ...).
        target: The flow-matching target, (B, ...).
        condition: Passed to `u`, or None.
        target_context: A context manager to enter while the half-jumps are evaluated.

    Returns:
        A scalar in at least float32.
    """
    with target_context or nullcontext():
        targets = compute_jump_targets(u, x, t, h, target, condition)
    return (promote_to_float32(output) - targets).square().mean()


def jump(
    u: Velocity,
    noise: Tensor,
    steps: int = 1,
    *,
    times: Sequence[float] | Tensor | None = None,
    condition: Condition = None,
) -> Tensor:
    """Sample from a flow map, without gradients: x <- x + h u(x, t, h), one evaluation per step.

    Args:
        u: A callable of (x, t, h), or of (x, t, h, condition).
        noise: The initial state, (B, ...).
        steps: The number of equal jumps.
        times: An increasing time grid in [0, 1], including both endpoints. Overrides `steps`.
        condition: Passed to `u`.

    Returns:
        The samples, with the shape and dtype of `noise`.
    """
    grid = make_time_grid(steps, times)
    lengths = (end - start for start, end in pairwise(grid))

    def evaluate_mean_velocity(x: Tensor, t: Tensor, *condition: Condition) -> Tensor:
        return u(x, t, torch.full_like(t, next(lengths)), *condition)

    return sample(evaluate_mean_velocity, noise, times=grid, condition=condition)


def bind_jump_length(u: Velocity, h: Tensor) -> Velocity:
    """Fix the jump length of a flow map.

    Args:
        u: A callable of (x, t, h), or of (x, t, h, condition).
        h: Jump lengths, (B,).

    Returns:
        A callable of (x, t), or of (x, t, condition).
    """
    return lambda x, t, *condition: u(x, t, h, *condition)


def sample_jump_lengths(t: Tensor, uniform: Tensor) -> Tensor:
    """Compute h = (1 - t) min(2 uniform, 1) in `JUMP_ROWS`, and h = 0 in the other rows.

    Half of the jumps end at t = 1, and the others end uniformly between t and 1.

    Args:
        t: Start times, (B,).
        uniform: Uniform random numbers in [0, 1), (B,).

    Returns:
        The jump lengths, (B,).
    """
    h = torch.zeros_like(t)
    h[JUMP_ROWS] = ((1 - t) * (2 * uniform).clamp(max=1))[JUMP_ROWS]
    return h


@torch.no_grad()
def compute_jump_targets(
    u: Velocity, x: Tensor, t: Tensor, h: Tensor, target: Tensor, condition: Condition
) -> Tensor:
    """Compute the regression targets of a flow map, without gradients.

    In `JUMP_ROWS` the target is (u(x, t, h / 2) + u(x + h / 2 u(x, t, h / 2), t + h / 2, h / 2)) / 2.

    Args:
        u: The flow map.
        x: Points on the paths, (B, ...).
        t: Their times, (B,).
        h: Jump lengths from `sample_jump_lengths`, (B,).
        target: The flow-matching target, (B, ...), which the other rows keep.
        condition: Passed to `u`, or None.

    Returns:
        The targets, (B, ...), in at least float32.
    """
    x, t, half_h, condition = tree_map_only(Tensor, lambda rows: rows[JUMP_ROWS], (x, t, h / 2, condition))
    half_jump = bind_jump_length(u, half_h * (half_h >= MIN_JUMP_LENGTH))
    u_first = promote_to_float32(evaluate_velocity(half_jump, x, t, condition))
    u_second = evaluate_velocity(
        half_jump, (x + broadcast_rows(half_h, x) * u_first).to(x.dtype), t + half_h, condition
    )
    targets = promote_to_float32(target).clone()
    targets[JUMP_ROWS] = (u_first + u_second) / 2
    return targets
