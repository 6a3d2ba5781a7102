"""A model: the pretrained flow, any post-trained student, the processor and the condition encoders."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from isofm.conditions import ConditionEncoders
from isofm.conditions.classifier import create_label_classifier
from isofm.conditions.inpainting import KnownPixels
from isofm.flow.guidance import guided
from isofm.flow.velocity import Velocity
from isofm.model.metadata import ModelMetadata
from isofm.nets import Network, build
from isofm.utils.errors import IsofmError, format_parameter


class FlowModel(nn.Module):
    """The model file holds exactly its `metadata` and its `state_dict`.

    Move it with `move_networks`. The processor and the encoders stay on the CPU, where they have float64.
    """

    def __init__(self, metadata: ModelMetadata, module: nn.Module | None = None) -> None:
        super().__init__()
        self.metadata = metadata
        self.net = build(metadata.architecture, module)
        self.student: Network | None = self.net.create_student() if metadata.student_times else None
        self.processor = metadata.create_processor()
        self.conditions = ConditionEncoders(
            metadata.data,
            metadata.architecture.clusters,
            metadata.text_encoder,
            scales_vector=not metadata.uses_model_units,
        )
        self.label_classifier = create_label_classifier(metadata.data, self.conditions)
        self.known_pixels = KnownPixels(metadata.data) if KnownPixels.is_possible(metadata.data) else None
        self.device = torch.device("cpu")

    def move_networks(self, device: torch.device) -> None:
        for net in filter(None, (self.net, self.student)):
            net.to(device)
        self.device = device

    def set_student(self, student: Network, times: tuple[float, ...]) -> None:
        self.student = student
        self.update_metadata(student_times=times)

    def update_metadata(self, **changes: object) -> None:
        self.metadata = ModelMetadata.model_validate(dict(self.metadata) | changes)

    def decode(self, x: Tensor, values: dict[str, Tensor]) -> Tensor:
        """Samples in the user's units, on the CPU. `values` are their conditions by key, not encoded."""
        samples = self.processor.decode_relative(x, values.get("vector")).cpu()
        return self.known_pixels(samples, values) if self.known_pixels else samples

    def get_velocity(self, guidance: float = 1.0, h: Tensor | None = None) -> Velocity:
        """The callable v(x, t, condition). For a flow map, `h` of shape (1,) is the jump length."""
        if h is not None and not self.metadata.architecture.jumps:
            raise IsofmError("`h` needs a flow map, and this model is not one. Train with the recipe map.")
        self.check_guidance(guidance)
        net = self.net if h is None else partial(self.net, h=h)
        return net if guidance == 1 else guided(net, guidance, null=self.conditions.get_null(self.device))

    def get_flow_times(self, steps: int) -> tuple[float, ...] | None:
        """The flow's time grid if it starts after t = 0, as a diffusion model's does."""
        start = self.net.get_start_time()
        return tuple(np.linspace(start, 1, steps + 1).tolist()) if start else None

    def check_guidance(self, guidance: float) -> None:
        if not math.isfinite(guidance):
            raise IsofmError(
                f"{format_parameter('guidance')} must be finite, got {guidance}. Use 1 for none."
            )
        if guidance != 1 and not self.metadata.supports_guidance:
            raise IsofmError(
                f"Guidance {guidance:g} needs a model trained on labels, clusters or conditions with "
                f"{format_parameter('label_dropout')} above 0, and this one was not. Leave guidance at 1."
            )
