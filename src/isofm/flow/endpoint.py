"""Post-training by endpoint regression (Luhman and Luhman, 2021)."""

from collections.abc import Sequence

from torch import Tensor

from isofm.flow.convention import STANDARD, Convention
from isofm.flow.sampling import get_endpoint, integrate, make_time_grid
from isofm.flow.velocity import Condition, Velocity
from isofm.utils.errors import IsofmError


def endpoint_loss(
    student: Velocity,
    noise: Tensor,
    endpoints: Tensor,
    steps: int = 1,
    *,
    times: Sequence[float] | None = None,
    condition: Condition = None,
    convention: Convention = STANDARD,
) -> Tensor:
    """The mean squared distance from a few Euler steps of `student` to where a teacher takes the same noise.

    At its minimum the student's samples have the teacher's distribution. Start the student from a copy of
    the teacher, and afterwards sample it with `isofm.sample(student, noise, steps)`:

        endpoints = isofm.sample(teacher, noise, 32, solver="adams-bashforth", condition=y)
        loss = isofm.endpoint_loss(student, noise, endpoints, condition=y)

    Args:
        student: A callable of (x, t), or of (x, t, condition). Gradients pass through all of its steps.
        noise: Standard normal noise, (B, ...).
        endpoints: The teacher's samples from `noise`, (B, ...).
        steps: The step count that the student will be sampled with.
        times: The student's time grid, as in `sample`. Overrides `steps`.
        condition: A tensor, or a tuple or dict of tensors, each (B, ...).
        convention: The student's time direction, time scale and prediction target.

    Returns:
        The loss, a scalar.
    """
    if endpoints.shape != noise.shape:
        raise IsofmError(
            f"endpoints must have the shape of noise, {tuple(noise.shape)}; got {tuple(endpoints.shape)}."
        )
    path = integrate(student, noise, make_time_grid(steps, times, convention), "euler", condition, convention)
    return (get_endpoint(path) - endpoints).square().mean()
