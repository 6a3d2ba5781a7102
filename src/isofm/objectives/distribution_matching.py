"""Distillation of latent and text-conditioned teachers: distribution matching, anchored by regression."""

from torch import Tensor

from isofm.flow.distribution_matching import distribution_matching_loss
from isofm.flow.frechet import normalize_gradient
from isofm.flow.velocity import Velocity
from isofm.nets import Network
from isofm.objectives.base import Batch, Objective, Student, bind_precision

TIME_RANGE = (0.05, 0.95)
GRADIENT_NORM = 0.1


class DistributionMatching(Objective):
    """In its batches, `x1` is where the teacher's ODE takes `x0`.

    Regression onto those endpoints covers every mode, and distribution matching then removes its blur, so
    the weight moves from the first to the second as the stage goes on.
    """

    def __init__(self, student: Student, critic: Network, teacher: Velocity) -> None:
        super().__init__()
        self.student, self.critic = student, critic
        self.teacher = bind_precision(teacher, student.precision)  # a closure, so DDP does not track it

    def forward(self, batch: Batch, progress: Tensor, phase: int) -> dict[str, Tensor]:
        samples, weight = self.student(batch.x0, batch.condition), (2 * progress).clamp(max=0.7)
        losses = distribution_matching_loss(
            normalize_gradient(samples, GRADIENT_NORM * weight),
            self.teacher,
            bind_precision(self.critic, self.student.precision),
            t=batch.t.clamp(*TIME_RANGE),
            noise=batch.x0.roll(batch.x0.numel() // 2 + 1),  # other rows' noise, or other positions'
            condition=batch.condition,
        )
        errors = normalize_gradient(samples, GRADIENT_NORM * (1 - weight)) - batch.x1
        return {"endpoint": errors.square().mean(), "distribution": losses.student, "critic": losses.critic}
