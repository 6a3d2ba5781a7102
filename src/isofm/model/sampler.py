"""The map from noise to samples in model space."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.flow.checks import check_integer
from isofm.flow.flowmap import jump
from isofm.flow.sampling import EVALUATIONS_PER_STEP, check_solver, sample
from isofm.model.flow_model import FlowModel
from isofm.model.metadata import FLOW_SOLVER, MIN_FLOW_EVALUATIONS
from isofm.nets import Network
from isofm.utils.errors import format_parameter


class Sampler(nn.Module):
    """Decides which network, solver and time grid serve a request, and validates it on construction.

    A two-stage model's student serves unguided Euler requests for its own step count, and for any count
    too low for the flow. The flow serves the others. `steps` is the count that is really taken.
    """

    def __init__(
        self,
        model: FlowModel,
        steps: int | None,
        guidance: float,
        solver: str | None,
        *,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        metadata = model.metadata
        steps = metadata.default_steps if steps is None else check_integer("steps", steps, minimum=1)
        check_solver("euler" if solver is None else solver)
        model.check_guidance(guidance)
        self.model, self.guidance, self.uses_bfloat16, self.requested_steps = model, guidance, bfloat16, steps
        self.uses_student = (
            model.student is not None
            and guidance == 1
            and solver in (None, "euler")
            and (steps == metadata.default_steps or steps < MIN_FLOW_EVALUATIONS)
        )
        self.solver = solver or (FLOW_SOLVER if metadata.is_two_stage and not self.uses_student else "euler")
        is_euler = self.solver == "euler"
        calibrations = metadata.calibrations if is_euler else {}
        if self.uses_student:
            self.steps, self.times = metadata.default_steps, metadata.student_times
        elif metadata.is_two_stage:
            self.steps = max(steps, MIN_FLOW_EVALUATIONS // EVALUATIONS_PER_STEP[self.solver])
            self.times = model.get_flow_times(self.steps)
            self.guidance = metadata.teacher_guidance if guidance == 1 else guidance
        else:
            self.steps = max((count for count in calibrations if count <= steps), default=steps)
            self.times = metadata.times.get(self.steps) if is_euler else None
        self.calibration = calibrations.get(self.steps)
        self.takes_jumps = metadata.architecture.jumps and is_euler and not self.uses_student

    @property
    def net(self) -> Network:
        """The network that serves the request."""
        return self.model.student if self.uses_student and self.model.student else self.model.net

    @property
    def nfe(self) -> int:
        """The network evaluations that one sample costs."""
        return self.steps * EVALUATIONS_PER_STEP[self.solver] * (1 if self.guidance == 1 else 2)

    def describe_step_change(self) -> str | None:
        """Why `steps` differs from the requested count, or None if it does not."""
        if self.steps == self.requested_steps:
            return None
        if self.uses_student:
            reason = (
                f"the model is post-trained for {self.steps}, and its flow needs {MIN_FLOW_EVALUATIONS} or "
                f"more. Train with {format_parameter('steps', self.requested_steps)} to use that count"
            )
        elif self.model.metadata.is_two_stage:
            reason = "this request needs the pretrained flow, whose distribution is wrong with fewer"
        else:
            reason = "that is the model's largest calibrated count within the request"
        return f"Taking {self.steps} step{'s' * (self.steps != 1)}, not {self.requested_steps}: {reason}."

    def forward(self, noise: Tensor, condition: Conditions) -> Tensor:
        """Standard normal `noise`, (B, *model_shape), and encoded conditions -> samples of the same shape."""
        condition = condition | self.model.conditions.sample_priors(noise)
        if self.guidance == 1:  # guidance appends the null images
            condition = self.net.embed_images(condition)
        x = self.net.scale_noise(noise, self.times[0]) if self.times else noise
        solve = (
            partial(jump, lambda x, t, h, condition: self._evaluate(x, t, condition, h[:1]))
            if self.takes_jumps
            else partial(sample, self._evaluate, solver=self.solver)
        )
        x = solve(x, self.steps, times=self.times, condition=condition)
        return self.calibration(x) if self.calibration else x

    def _evaluate(self, x: Tensor, t: Tensor, condition: Conditions, h: Tensor | None = None) -> Tensor:
        velocity = self.net if self.uses_student else self.model.get_velocity(self.guidance, h)
        with torch.autocast(x.device.type, torch.bfloat16) if self.uses_bfloat16 else nullcontext():
            return velocity(x, t, condition).float()
