"""The description of a model, stored as JSON in its file."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from isofm.conditions.state import get_vector_size
from isofm.conditions.text import TextConfig
from isofm.data import Schema
from isofm.model.calibration import Calibration
from isofm.nets import Architecture
from isofm.processors import DataProcessor, VaeConfig, create_processor
from isofm.processors.identity import IdentityProcessor

FLOW_SOLVER = "adams-bashforth"
MIN_FLOW_EVALUATIONS = 16  # with fewer, a plain flow's samples have the wrong distribution


class ModelMetadata(BaseModel):
    """Everything but the tensors."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Architecture
    data: Schema
    recipe: str
    vae: VaeConfig | None = None
    text_encoder: TextConfig | None = None
    supports_guidance: bool = False
    """Whether conditions were dropped in training, so that the network has an unconditional velocity."""
    teacher_guidance: float = 1.0
    """The guidance that was distilled into the student, which the flow then applies by default."""
    uses_model_units: bool = False
    """Whether arrays and vector conditions reach the network unscaled, as a distilled module expects."""
    is_two_stage: bool = False
    """Whether few steps are the student's job, so that the flow takes at least `MIN_FLOW_EVALUATIONS`."""
    student_times: tuple[float, ...] | None = Field(default=None, min_length=2)
    """The Euler time grid of the post-trained student, or None if the model has none."""
    unfinished_fraction: float | None = None
    """The fraction of its run's budget at which the model was saved, or None if the run had finished."""
    times: dict[int, tuple[float, ...]] = {}
    """From format 1: the Euler time grid for a step count. Other counts use a uniform grid."""
    calibrations: dict[int, Calibration] = {}
    """From format 1, by step count. With any, Euler takes the largest count that the request allows."""

    @property
    def default_steps(self) -> int:
        if self.student_times:
            return len(self.student_times) - 1
        return MIN_FLOW_EVALUATIONS if self.is_two_stage else 2

    @property
    def default_step_counts(self) -> tuple[int, ...]:
        """The step counts to preview and to score."""
        return (self.default_steps,) if self.is_two_stage else (1, 2, 4)

    def create_processor(self) -> DataProcessor:
        if self.uses_model_units and not self.data.is_image:
            return IdentityProcessor(self.data)
        return create_processor(self.data, self.vae)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        net, schema, processor = self.architecture, self.data, self.create_processor()
        expected = processor.model_shape, len(schema.classes), get_vector_size(schema)
        if (net.shape, net.classes, net.condition_size) != expected:
            raise ValueError("the network and the data differ in shape, classes or condition")
        if net.category_sizes != processor.category_sizes:
            raise ValueError("the network and the data differ in their categories")
        if any(len(grid) != steps + 1 for steps, grid in self.times.items()):
            raise ValueError("a grid for K steps needs K + 1 times")
        channels = processor.model_shape[0] if processor.is_pixel_space else None
        if any(len(calibration.curves) != channels for calibration in self.calibrations.values()):
            raise ValueError("a calibration needs images, and one curve for each channel")
        return self
