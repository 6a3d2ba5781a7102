"""Path straightness: acceleration, curvature and the Euler error at each step count."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from isofm.flow.checks import check_integer
from isofm.flow.convention import STANDARD, Convention
from isofm.flow.sampling import get_endpoint, integrate, make_time_grid
from isofm.flow.velocity import Condition, Velocity, disable_gradients


@dataclass(frozen=True)
class Straightness:
    """Means over the paths. Derivatives are with respect to progress (0 to 1), in every convention.

    Attributes:
        times: The interior points of the fine grid, in model time, (fine_steps - 1,).
        acceleration: |Dv/Dt| at each of `times`, with the Euclidean norm over one example.
        curvature: The paper's kappa(t) = |Dv/Dt| / (|v|^2 + 1e-6) at each of `times`.
        speed_variation: The standard deviation of |v| along a path, divided by its mean.
        step_errors: For 1, 2, 4, ... Euler steps, the distance from the fine solution, divided by the
            distance between the fine solution and its noise.
    """

    times: Tensor
    acceleration: Tensor
    curvature: Tensor
    speed_variation: float
    step_errors: dict[int, float]

    def steps_needed(self, tolerance: float = 0.05) -> int | None:
        """Find the smallest step count whose error, and that of every larger count, is within `tolerance`.

        Args:
            tolerance: The maximum relative error, as in `step_errors`.

        Returns:
            A key of `step_errors`, or None if the largest step count exceeds `tolerance`.
        """
        max_failing_steps = max(
            (steps for steps, error in self.step_errors.items() if not error <= tolerance), default=0
        )
        return min((steps for steps in self.step_errors if steps > max_failing_steps), default=None)


def straightness(
    velocity: Velocity,
    noise: Tensor,
    *,
    condition: Condition = None,
    convention: Convention = STANDARD,
    fine_steps: int = 32,
) -> Straightness:
    """Integrate from `noise` with the midpoint solver, and measure Dv/Dt = dv/dt + (v . grad) v on the paths.

    Dv/Dt is a second-order central difference of the velocity along the path. It needs only forward passes,
    fewer than 4 `fine_steps`, so any attention kernel works. Differencing multiplies the model's rounding
    error by `fine_steps`: in bfloat16, a straight path measures up to 0.1 |v| at the default.

    Args:
        velocity: A callable of (x, t), or of (x, t, condition). Put a module in eval mode first.
        noise: The initial states, (B, ...).
        condition: Passed to `velocity`.
        convention: The model's time direction, time scale and prediction target.
        fine_steps: The step count of the reference solution, at least 2.

    Returns:
        The measurements, averaged over the B paths, with tensors on the CPU.
    """
    fine_steps = check_integer("fine_steps", fine_steps, minimum=2)

    def integrate_path(steps: int, solver: str) -> Iterator[Tensor]:
        return integrate(velocity, noise, make_time_grid(steps), solver, condition, convention)

    with disable_gradients():
        speeds, accelerations, central_speeds, v_previous = [], [], [], None
        for x, x_fine in pairwise(integrate_path(fine_steps, "midpoint")):
            v = (x_fine - x) * fine_steps
            speeds.append(_compute_row_norms(v))
            if v_previous is not None:
                accelerations.append(_compute_row_norms(v - v_previous) * fine_steps)
                central_speeds.append(_compute_row_norms(v + v_previous) / 2)
            v_previous = v
        displacement = _compute_row_norms(x_fine - noise).mean().clamp(min=1e-12)
        step_errors = {
            steps: float(
                _compute_row_norms(get_endpoint(integrate_path(steps, "euler")) - x_fine).mean()
                / displacement
            )
            for steps in (2**power for power in range(fine_steps.bit_length()))
        }

    speed, acceleration = torch.stack(speeds), torch.stack(accelerations)  # (time, row)
    return Straightness(
        times=convention.to_model_time(torch.tensor(make_time_grid(fine_steps)[1:-1])),
        acceleration=acceleration.mean(1).cpu(),
        curvature=(acceleration / (torch.stack(central_speeds).square() + 1e-6)).mean(1).cpu(),
        speed_variation=float((speed.std(0, correction=0) / speed.mean(0).clamp(min=1e-12)).mean()),
        step_errors=step_errors,
    )


def _compute_row_norms(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1).square().sum(1).sqrt()
