"""Classifier-free guidance (CFG), applied during sampling or learned during training."""

import torch
from torch import Tensor

from isofm.flow.lookahead import sample_rows
from isofm.flow.velocity import (
    Condition,
    Velocity,
    broadcast_rows,
    evaluate_velocity,
    get_condition_tensors,
    promote_to_float32,
)
from isofm.utils.errors import IsofmError
from isofm.utils.torch_private import tree_map, tree_map_only

LEARNED_GUIDANCE_MAX_TIME = 0.6  # later on the path, the class is already determined


def guided(velocity: Velocity, scale: float, *, null: Condition) -> Velocity:
    """Wrap a velocity with classifier-free guidance, evaluated as one call on 2 B rows.

        v(x, t, null) + scale (v(x, t, condition) - v(x, t, null))

    The combination is affine, so it is valid in every `Convention`.

    Args:
        velocity: A callable of (x, t, condition).
        scale: The guidance scale. At 1, `velocity` is returned unchanged.
        null: The unconditional input used in training: a number, or one row with the condition's structure.

    Returns:
        A callable of (x, t, condition) whose output is shaped like `x`, (B, ...).
    """
    if scale == 1:
        return velocity

    def evaluate_guided(x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        row_count = x.shape[0]
        if not get_condition_tensors(condition, row_count):
            raise IsofmError("Guidance needs a condition, but got null_row. Pass condition=, or use scale=1.")
        t = t.expand(row_count) if t.ndim == 0 else t  # some solvers pass a scalar t
        v = promote_to_float32(
            evaluate_velocity(
                velocity, torch.cat([x, x]), torch.cat([t, t]), _append_null_rows(condition, null)
            )
        )
        return torch.lerp(v[row_count:], v[:row_count], scale)

    return evaluate_guided


@torch.no_grad()
def add_learned_guidance(
    velocity: Velocity,
    x: Tensor,
    t: Tensor,
    v: Tensor,
    target: Tensor,
    *,
    scale: float,
    null: Condition,
    offset: Tensor,
    ramp: Tensor | float = 1.0,
    eligible: Tensor | float = 1.0,
) -> Tensor:
    """Add the guidance term to a flow-matching target, so that the model learns the guided velocity.

        target + (1 - 1 / scale) (v - v_null)    where t < LEARNED_GUIDANCE_MAX_TIME

    The fixed point of regression on this target is v = v_null + scale (E[target] - v_null). The null pass
    runs on a quarter of the rows, weighted so that the expectation over `offset` is the equation above.

    Args:
        velocity: A deterministic callable of (x, t, condition).
        x: Points on the paths, (B, ...).
        t: Their times, (B,).
        v: The conditional velocity at those points, (B, ...).
        target: The flow-matching target, (B, ...).
        scale: The guidance scale to learn.
        null: One row of the null condition, as tensors without a batch axis.
        offset: A uniform random scalar in [0, 1) that selects the rows.
        ramp: A multiplier of the guidance term from 0 to 1, for warm-up.
        eligible: 1 for rows that may be guided and 0 for the others, (B,).

    Returns:
        The new target, (B, ...), without gradients.
    """
    mask = eligible * (t < LEARNED_GUIDANCE_MAX_TIME)
    rows, weights = sample_rows(mask + 1e-6, (len(t) + 3) // 4, offset)
    null = tree_map(lambda row: row.expand(len(rows), *row.shape), null)
    direction = v[rows] - velocity(x[rows], t[rows], null)
    weights = (1 - 1 / scale) * ramp * (weights * mask[rows])
    return target.index_add(0, rows, broadcast_rows(weights, x) * direction)


def _append_null_rows(condition: Condition, null: Condition) -> Condition:
    """Concatenate the B rows of `condition` with B copies of `null`."""

    def append_null(rows: Tensor | None, null_row: Tensor | float) -> Tensor | None:
        if rows is None:
            return None
        return torch.cat(
            [rows, torch.as_tensor(null_row, dtype=rows.dtype, device=rows.device).expand_as(rows)]
        )

    try:
        if isinstance(null, int | float):
            return tree_map_only(Tensor, lambda rows: append_null(rows, null), condition)
        return tree_map(append_null, condition, null)
    except (RuntimeError, TypeError, ValueError) as error:
        raise IsofmError(
            f"null must be a number, or have the structure and shape of one row of condition: {error}"
        ) from error
