"""Post-training by distribution matching distillation (Yin et al., 2024)."""

from typing import NamedTuple

import torch
from torch import Tensor

from isofm.flow.velocity import Condition, Velocity, broadcast_rows, disable_gradients, evaluate_velocity


class DistributionMatchingLosses(NamedTuple):
    """Two scalars whose gradients are disjoint, so their sum trains both networks."""

    student: Tensor
    critic: Tensor


def distribution_matching_loss(
    samples: Tensor,
    teacher: Velocity,
    critic: Velocity,
    *,
    t: Tensor,
    noise: Tensor,
    condition: Condition = None,
) -> DistributionMatchingLosses:
    """Move a student's samples towards the teacher's distribution. It needs no data.

    With f = x_t + (1 - t) v the predicted data at x_t = (1 - t) noise + t samples, the samples descend

        (f_critic - f_teacher) / mean |samples - f_teacher|

    which is the gradient of the reverse KL divergence at time t, normalized for each row. Meanwhile the
    critic learns the samples' own flow. Start it, and the student, from copies of the teacher.

    Args:
        samples: The student's output, with gradients, (B, ...).
        teacher: A velocity with noise at t = 0; see `as_velocity`. Wrap it in `guided` to distill guidance.
        critic: A trainable velocity of the same form.
        t: Times in (0, 1), (B,).
        noise: Standard normal noise that is independent of `samples`, (B, ...).
        condition: The conditions of `samples`.

    Returns:
        The student's loss, and the critic's flow-matching loss.
    """
    x1, time = samples.detach(), broadcast_rows(t, samples)
    x = torch.lerp(noise, x1, time)
    v_critic = evaluate_velocity(critic, x, t, condition)
    with disable_gradients():
        v_teacher = evaluate_velocity(teacher, x, t, condition)
        distance = (x + (1 - time) * v_teacher - x1).abs().flatten(1).mean(1).clamp(min=1e-6)
        target = x1 + (1 - time) * (v_teacher - v_critic) / broadcast_rows(distance, x1)
    return DistributionMatchingLosses(
        student=(samples - target).square().mean() / 2, critic=(v_critic - (x1 - noise)).square().mean()
    )
