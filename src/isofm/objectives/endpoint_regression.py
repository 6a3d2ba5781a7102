"""Post-training for data that is not pixels: regression onto the pretrained flow's endpoints."""

from torch import Tensor

from isofm.flow.endpoint import endpoint_loss
from isofm.objectives.base import Batch, Objective, Student, bind_precision


class EndpointRegression(Objective):
    """In its batches, `x1` is where the teacher's ODE takes `x0`."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student = student

    def forward(self, batch: Batch, progress: Tensor, phase: int) -> dict[str, Tensor]:
        net, times = self.student.net, self.student.times
        velocity, start = bind_precision(net, self.student.precision), net.scale_noise(batch.x0, times[0])
        return {"endpoint": endpoint_loss(velocity, start, batch.x1, times=times, condition=batch.condition)}
