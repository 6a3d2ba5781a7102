"""The layout of a dataset in the user's terms: shape, dtype, classes and columns."""

import math
from typing import Annotated, Any, Literal, Self, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from isofm.data import limits
from isofm.data.columns import TableSchema
from isofm.data.recording_layout import RecordingLayout
from isofm.utils.errors import format_parameter

Kind = Literal["image", "field", "segmentation", "array", "table", "actions"]
"""An image is uint8. A field is an image in any other dtype or units. A segmentation map holds IDs."""
SPATIAL_KINDS = ("image", "field", "segmentation")
DType = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64",
]  # fmt: skip
DTYPES = get_args(DType)


class ConditionImage(BaseModel):
    """An image or a field that accompanies each example."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    """H, W, C. It need not be the examples' size."""
    dtype: DType


class Schema(BaseModel):
    """A description of one example. It is stored in the model file, so every field is validated."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Kind
    shape: tuple[PositiveInt, ...] = Field(min_length=1)
    """One example in the user's layout; images are H, W, C."""
    dtype: DType
    channels_first: bool = False
    """Whether a field of three axes is C, H, W."""
    display_range: tuple[tuple[FiniteFloat, FiniteFloat], ...] = ()
    """For each channel of a field, the values that are displayed as black and as white."""
    category_ids: tuple[Annotated[int, Field(ge=0, le=255)], ...] = Field(default=(), max_length=256)
    """The values that occur in segmentation maps."""

    classes: tuple[str, ...] = Field(default=(), max_length=limits.CLASSES)
    class_counts: tuple[NonNegativeInt, ...] = ()
    numbered_classes: bool = False
    """Whether the data's own labels were indices into `classes`, and not the names themselves."""
    condition_size: int = Field(default=0, ge=0, le=limits.CONDITION_VALUES)
    condition_images: tuple[ConditionImage, ...] = ()
    has_captions: bool = False
    recording: RecordingLayout | None = None

    columns: tuple[str, ...] = ()
    """A table's header, including the label and condition columns."""
    label_column: str | None = None
    condition_columns: tuple[str, ...] = ()
    table: TableSchema | None = None
    """The types and structure of a table's generated columns, unless it is read as an array."""
    integer_columns: tuple[bool, ...] = ()
    """For each column of a table that is read as an array, whether it holds integers only."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        check_shape(self.kind, self.shape)
        if self.is_image and (self.dtype != "uint8" or self.shape[2:] not in ((1,), (3,), (4,))):
            raise ValueError(f"expected uint8 images with 1, 3 or 4 channels, got {self.dtype} {self.shape}")
        if self.is_spatial and len(self.shape) not in ((3,) if self.channels_first else (2, 3)):
            raise ValueError(f"expected an image of 2 or 3 axes, got {self.shape}")
        if self.display_range and (self.kind != "field" or len(self.display_range) != self.image_shape[2]):
            raise ValueError("only a field has a display range, with one entry for each channel")
        if bool(self.category_ids) != (self.kind == "segmentation"):
            raise ValueError("segmentation maps, and only they, have category IDs")
        described = self.table.columns if self.table else self.integer_columns
        column_counts = {(len(self.numeric_columns),), (len(described),), self.shape}
        if self.kind == "table" and len(column_counts) > 1:
            raise ValueError(f"the columns do not match a table of shape {self.shape}")
        if (self.kind == "actions") != (self.recording is not None):
            raise ValueError("actions need a recording layout, and no other kind has one")
        if self.recording:
            self.recording.check_sizes(self.shape, self.condition_size, len(self.condition_images))
        if not len(set(self.classes)) == len(self.classes) == len(self.class_counts):
            raise ValueError("each class needs a unique name and one count")
        return self

    @property
    def is_image(self) -> bool:
        """Whether examples can be displayed, saved as PNG and passed to an image feature network."""
        return self.kind == "image"

    @property
    def is_spatial(self) -> bool:
        """Whether examples are images, fields or segmentation maps, which have an `image_shape`."""
        return self.kind in SPATIAL_KINDS

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """H, W, C of an image or a field, whatever its layout."""
        first, second, third = (*self.shape, 1)[:3]
        return (second, third, first) if self.channels_first else (first, second, third)

    def to_channels_last[T](self, examples: T) -> T:
        """A view of an array or tensor of images or fields: (N, *shape) -> (N, H, W, C)."""
        batch: Any = examples
        if len(self.shape) == 2:
            batch = batch[..., None]
        return cast(T, batch.swapaxes(1, 2).swapaxes(2, 3) if self.channels_first else batch)

    def from_channels_last[T](self, images: T) -> T:
        """The inverse of `to_channels_last`."""
        batch: Any = images
        if len(self.shape) == 2:
            batch = batch[..., 0]
        return cast(T, batch.swapaxes(2, 3).swapaxes(1, 2) if self.channels_first else batch)

    @property
    def has_continuous_condition(self) -> bool:
        """Whether an example has any condition other than its label."""
        return bool(self.condition_size or self.condition_images or self.has_captions)

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The names of an example's values."""
        return tuple(
            name for name in self.columns if name not in (self.label_column, *self.condition_columns)
        )


def check_shape(kind: Kind, shape: tuple[int, ...]) -> None:
    """Reject examples that exceed the limits."""
    if kind in SPATIAL_KINDS:
        remedy = f"Choose a lower {format_parameter('resolution')}."
        limits.check_limit(limits.IMAGE_SIDE, max(shape), "pixels per side", remedy)
    else:
        limits.check_limit(limits.EXAMPLE_AXES, len(shape), "axes in one example", "Merge some of them.")
        remedy = "Split it, and check that the first axis indexes the examples."
        limits.check_limit(limits.EXAMPLE_VALUES, math.prod(shape), "values in one example", remedy)
