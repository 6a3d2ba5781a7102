"""The isokinetic penalty: the change of the velocity along the model's own path (arXiv:2604.04491).

`isokinetic` supports any network. `compute_row_penalties` is the computation alone, without validation or
RNG replay: it never synchronizes with the device, and compiles as one graph.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from isofm.flow.checks import check_times
from isofm.flow.convention import STANDARD, Convention
from isofm.flow.lookahead import Lookahead, sample_lookahead, sample_rows, sample_uniform
from isofm.flow.replay import RNGState, get_modules, replay_rng_state
from isofm.flow.velocity import (
    Condition,
    Velocity,
    broadcast_rows,
    evaluate_velocity,
    get_condition_tensors,
    promote_to_float32,
)
from isofm.utils.errors import IsofmError
from isofm.utils.torch_private import BatchNormBase, tree_map_only

type Strength = float | Literal["auto"]

REFERENCE_DIMENSION = 3 * 32 * 32  # the example size at which `strength` equals the paper's weight
MIN_SPEED = 0.01  # bounds 1 / rms(v), which would diverge for a zero-initialized output layer
DATA_PREDICTION_MAX_TIME = 0.95  # converting a data prediction to a velocity divides by 1 - t

# The automatic penalty.
TANGENTIAL_GAIN = 1.1
RADIAL_GAIN, RADIAL_ALPHA = 200, 32  # the radial weight has decayed to 3% at t = 0.1


class Isokinetic(NamedTuple):
    """The result of `isokinetic`."""

    v: Tensor
    """The model's unmodified output, (B, ...)."""
    penalty: Tensor
    """The term to add to the mean squared error of the velocity: a scalar, or (B,) without reduction."""


def isokinetic(
    velocity: Velocity,
    x: Tensor,
    t: Tensor,
    *,
    condition: Condition = None,
    strength: Strength = "auto",
    alpha: float = 2,
    p_iso: float = 1,
    lookahead: Lookahead = "lognormal",
    squared: bool = False,
    share: float = 1.0,
    mask: Tensor | None = None,
    reduction: Literal["mean", "none"] = "mean",
    generator: torch.Generator | None = None,
    convention: Convention = STANDARD,
) -> Isokinetic:
    """Evaluate the velocity, and penalize its change over a short Euler step.

    With v_ahead = v(x + eps v, t + eps), computed without gradients, a numeric `strength` gives, per row,

        strength / sqrt(3072)  (1 - t)^alpha / eps  mean|v - v_ahead| / rms(v)

    which is the paper's Algorithm 1, normalized to be independent of the example size. "auto" gives

        w / eps  mean (v - v_ahead)^2 / (1 + 3 a rms(v)),    a = rms(v - v_ahead) / eps
        w = 1.1 alpha (1 - t)^alpha (1 - r) + 200 eps^2 (1 - t)^32 r^4,    r = cos^2(v - v_ahead, x)

    with no gradient through w, a or rms(v). The weight w keeps the penalty from inflating the samples'
    variance. Both passes use the same dropout masks, and the second does not
    update a module's buffers. In a training loop:

        v, penalty = isokinetic(model, x_t, t, condition=y)
        loss = F.mse_loss(v, x1 - x0) + penalty

    Args:
        velocity: A callable of (x, t), or of (x, t, condition).
        x: Points on the paths from noise to data of about unit scale, (B, ...).
        t: Their times, (B,), in model time.
        condition: A tensor, or a tuple or dict of tensors, each (B, ...).
        strength: "auto" needs no tuning. A number is the paper's fixed weight, which it sets to 4.
        alpha: The exponent of the time weight (1 - t)^alpha.
        p_iso: The probability that this call applies the penalty.
        lookahead: eps, as a fraction of the path: "lognormal", "beta", a number or a distribution.
            It is clamped to 0.999 (1 - t).
        squared: Use the paper's equation 14, strength mean (v - v_ahead)^2.
        share: The fraction of rows in the second pass, weighted to keep the penalty unbiased. Below 1, the
            network must have no dropout or batch statistics, and get all per-row inputs from `condition`.
        mask: True at valid elements of `x` and False at padding; its axes are the leading axes of `x`.
        reduction: "mean", or "none" for one penalty per row.
        generator: The random number generator for eps, `p_iso` and `share`.
        convention: The model's time direction, time scale and prediction target.

    Returns:
        The model output `v`, (B, ...), and `penalty`: a scalar, or (B,) if `reduction` is "none".
    """
    check_penalty_settings(strength, alpha, p_iso, squared, share)
    if reduction not in ("mean", "none"):
        raise IsofmError(f'reduction must be "mean" or "none"; got {reduction!r}.')
    remedy = "Pass the model's range, as in convention=Convention(time_scale=1000)."
    check_times(t, x, convention.time_scale, remedy)
    _check_mask(mask, x)
    rng_state = RNGState(x.device)
    v = evaluate_velocity(velocity, x, t, condition)
    if share < 1:
        _check_row_independence(velocity, rng_state)
        get_condition_tensors(condition, len(x))

    is_applied = is_penalized(
        strength, p_iso, lambda: float(sample_uniform((), torch.device("cpu"), generator))
    )
    # A forward pass may run collectives, so a rank that skipped the second pass would deadlock the others.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    penalty = promote_to_float32(x.new_zeros(len(x)))
    if is_applied or (is_distributed and strength != 0):

        def evaluate_second_pass(*inputs: object) -> Tensor:
            with replay_rng_state(velocity, rng_state):
                return velocity(*tree_map_only(Tensor, torch.clone, inputs))  # it may drop labels in place

        penalty = is_applied * compute_row_penalties(
            evaluate_second_pass,
            x,
            t,
            v,
            eps=sample_lookahead(lookahead, len(x), x.device, generator),
            condition=condition,
            strength=strength,
            alpha=alpha,
            squared=squared,
            share=share,
            offset=sample_uniform((), x.device, generator) if share < 1 else None,
            mask=mask,
            convention=convention,
        )
    return Isokinetic(v, penalty.mean() if reduction == "mean" else penalty)


def is_penalized(strength: Strength, p_iso: float, draw_uniform: Callable[[], float]) -> bool:
    """Decide whether an update applies the penalty.

    Args:
        strength: The penalty weight. 0 disables the penalty.
        p_iso: The probability of applying the penalty.
        draw_uniform: Returns a sample of U[0, 1). Called only if `strength` is not 0 and `p_iso` is below 1.

    Returns:
        True with probability `p_iso`, or False if `strength` is 0.
    """
    return strength != 0 and (p_iso == 1 or draw_uniform() < p_iso)


def compute_row_penalties(
    velocity: Velocity,
    x: Tensor,
    t: Tensor,
    v: Tensor,
    eps: Tensor,
    *,
    condition: Condition = None,
    strength: Strength | Tensor = "auto",
    alpha: float = 2,
    squared: bool = False,
    share: float = 1.0,
    offset: Tensor | None = None,
    mask: Tensor | None = None,
    convention: Convention = STANDARD,
) -> Tensor:
    """Compute the penalty of each row, by the equations in `isokinetic`, given the first forward pass.

    Args:
        velocity: A deterministic callable of (x, t), or of (x, t, condition), for the second pass.
        x: Points on the paths, (B, ...).
        t: Their times, (B,), in model time.
        v: The model output at (x, t), with gradients, (B, ...).
        eps: Step sizes from `sample_lookahead`, (B,).
        offset: A uniform random scalar in [0, 1) that selects the rows if `share` is below 1. The other rows
            get zero, and the expectation of each row is unchanged.
        condition, strength, alpha, squared, share, mask, convention: As in `isokinetic`.

    Returns:
        The penalties, (B,), in at least float32.
    """
    row_count = x.shape[0]
    progress = convention.to_progress(promote_to_float32(t).reshape(-1)).clamp(0, 1)
    if share < 1:
        importance = (1 - progress) ** (0 if squared else alpha) + 1e-3
        offset = torch.rand((), device=x.device) if offset is None else offset
        rows, weights = sample_rows(importance, math.ceil(share * row_count), offset)
        mask = None if mask is None else broadcast_rows(mask, x).expand_as(x)
        batch = (x, t, progress, v, condition, mask)
        x, t, progress, v, condition, mask = tree_map_only(Tensor, lambda tensor: tensor[rows], batch)
        eps = eps[: rows.shape[0]]  # eps is i.i.d., so a row that is selected twice gets two values

    max_progress = DATA_PREDICTION_MAX_TIME if convention.predicts == "data" else 1
    eps = torch.minimum(eps, 0.999 * (max_progress - progress)).clamp(min=1e-4)
    v = _zero_padding(convention.to_velocity(v, x, progress), mask)
    with torch.no_grad():
        x_ahead = x + broadcast_rows(eps, x) * v
        progress_ahead = (progress + eps).clamp(max=1)
        time_dtype = t.dtype if t.is_floating_point() else progress_ahead.dtype
        t_ahead = convention.to_model_time(progress_ahead).reshape(t.shape).to(time_dtype)
        output = evaluate_velocity(velocity, x_ahead.to(x.dtype), t_ahead, condition)
        v_ahead = _zero_padding(convention.to_velocity(output, x_ahead, progress_ahead), mask)

    delta_v = v - v_ahead
    speed = (_compute_row_means(v.detach().square(), mask).sqrt() + 1e-6).clamp(min=MIN_SPEED)
    if isinstance(strength, str):
        mean_square = _compute_row_means(delta_v.square(), mask)
        weight = _compute_automatic_weight(delta_v.detach(), _zero_padding(x, mask), progress, eps, alpha)
        # Quadratic for a small acceleration, unlike the paper's form, which biases nearly straight paths.
        # For a large one the gradient saturates, since training diverges without that bound.
        acceleration = mean_square.detach().sqrt() / eps
        penalty = weight / eps * mean_square / (1 + 3 * acceleration * speed)
    elif squared:
        penalty = strength * _compute_row_means(delta_v.square(), mask)
    else:
        weight = strength / math.sqrt(REFERENCE_DIMENSION) * (1 - progress) ** alpha / eps
        penalty = weight * _compute_row_means(delta_v.abs(), mask) / speed
    penalty = penalty * (progress <= max_progress)
    return penalty.new_zeros(row_count).index_add(0, rows, penalty * weights) if share < 1 else penalty


def _compute_automatic_weight(delta_v: Tensor, x: Tensor, t: Tensor, eps: Tensor, alpha: float) -> Tensor:
    """Weight each row by how much of its acceleration is radial, along `x`.

    A flow contracts and then expands, and penalizing that turns v into a mean velocity, which over many steps
    inflates the variance. So the radial part is penalized only near t = 0: a sampler with few steps starts
    its longest one there, and a sampler with many spends almost none of its time there.
    """
    delta_v, x = delta_v.reshape(len(x), -1), x.detach().to(delta_v.dtype).reshape(len(x), -1)
    radial = torch.cosine_similarity(delta_v, x).square()
    tangential_weight = TANGENTIAL_GAIN * alpha * (1 - t) ** alpha
    return tangential_weight * (1 - radial) + RADIAL_GAIN * eps**2 * (1 - t) ** RADIAL_ALPHA * radial**4


def _zero_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    """Set `values` to zero where `mask` is False, even if they are NaN."""
    return values if mask is None else values.where(broadcast_rows(mask, values).bool(), 0)


def _compute_row_means(values: Tensor, mask: Tensor | None) -> Tensor:
    """Average each row over its unmasked elements. `values` must be zero where `mask` is False."""
    flat = values.reshape(values.shape[0], -1)
    if mask is None:
        return flat.mean(1)
    element_counts = broadcast_rows(mask, values).bool().expand_as(values).reshape_as(flat).sum(1)
    return flat.sum(1) / element_counts.clamp(min=1)


def check_penalty_settings(
    strength: Strength, alpha: float, p_iso: float, squared: bool, share: float
) -> None:
    """Raise `IsofmError` if a penalty setting is out of range, or conflicts with `strength="auto"`.

    Args:
        strength, alpha, p_iso, squared, share: As in `isokinetic`.
    """
    if strength == "auto":
        if squared or alpha == 0:
            raise IsofmError("squared and alpha=0 require a numeric strength, such as strength=4.")
    elif isinstance(strength, str) or not 0 <= strength < math.inf:
        raise IsofmError(f'strength must be "auto" or a finite non-negative number; got {strength!r}.')
    if not alpha >= 0:
        raise IsofmError(f"alpha must be non-negative; got {alpha}.")
    if not 0 <= p_iso <= 1:
        raise IsofmError(f"p_iso must be a probability, from 0 to 1; got {p_iso}.")
    if not 0 < share <= 1:
        raise IsofmError(f"share must be above 0 and at most 1; got {share}.")


def _check_mask(mask: Tensor | None, x: Tensor) -> None:
    if mask is not None and (
        mask.ndim > x.ndim
        or any(size not in (1, x_size) for size, x_size in zip(mask.shape, x.shape, strict=False))
    ):
        raise IsofmError(
            f"The axes of mask must be the leading axes of x, {tuple(x.shape)}; got {tuple(mask.shape)}. "
            "Add an axis of size 1 for each omitted axis, as in mask[:, None]."
        )


def _check_row_independence(velocity: Velocity, rng_state: RNGState) -> None:
    """Reject dropout and batch statistics, which differ on a row subset and would count as acceleration."""
    has_batch_norm = any(
        isinstance(module, BatchNormBase) and module.training for module in get_modules(velocity)
    )
    if has_batch_norm or rng_state.has_torch_advanced():
        cause = "BatchNorm" if has_batch_norm else "dropout or other random operations"
        raise IsofmError(f"share below 1 cannot be used on a network with {cause}. Use share=1.")
