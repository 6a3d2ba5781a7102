"""The one pixel format of a set of image files, and the conversion of each file to it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from isofm.data.images import (
    apply_orientation,
    get_orientation,
    get_oriented_size,
    is_grayscale,
    resize_and_crop,
    resize_and_crop_field,
)
from isofm.data.options import Size
from isofm.data.scans import correct_polarity, count_field_channels, get_dtype, read_field
from isofm.data.segmentation import resize_and_crop_map
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError

OpenImage = Image.Image | Array  # an (H, W, C) array for a TIFF that Pillow cannot decode

CHANNEL_NAMES = {1: "grayscale", 3: "color", 4: "transparent"}
MIN_TRANSPARENT_FRACTION = 0.05  # a few stray files do not give photographs an alpha channel
TWELVE_BIT_LEVELS = 4096


class MixedUnitsError(IsofmError):
    """A fault of the whole set, which skipping one file would hide."""


class Header(NamedTuple):
    size: Size
    channels: int
    dtype: str


@dataclass(frozen=True)
class PixelFormat:
    channels: int
    dtype: str = "uint8"
    is_segmentation: bool = False

    def convert_image(self, image: OpenImage, size: Size) -> Array:
        """(*size, channels) in `dtype`."""
        if self.is_segmentation:
            ids = read_category_ids(image)
            if ids.shape[2] != 1:
                raise ValueError("it has colors, but a segmentation map has one channel of IDs or a palette")
            return resize_and_crop_map(ids, size).astype(self.dtype)
        if self.dtype == "uint8" and isinstance(image, Image.Image):
            return resize_and_crop(_reduce_bit_depth(image), size, self.channels)
        values = read_field(image) if isinstance(image, Image.Image) else image
        if not np.isfinite(values).all():
            raise ValueError("it contains NaN or infinite values")
        if values.shape[2] not in (1, self.channels) or not np.can_cast(values.dtype, self.dtype):
            raise ValueError(f"it has {values.shape[2]} channel(s) of {values.dtype}, unlike the others")
        resized = resize_and_crop_field(values.astype(self.dtype), size)
        return np.broadcast_to(resized, (*size, self.channels))


def read_header(image: OpenImage) -> Header:
    if not isinstance(image, Image.Image):
        return Header((image.shape[0], image.shape[1]), image.shape[2], image.dtype.name)
    size, dtype = get_oriented_size(image), get_dtype(image)
    if dtype != "uint8":
        return Header(size, count_field_channels(image), dtype)
    # Screenshots and plots have an alpha channel that is opaque throughout.
    if image.has_transparency_data and np.asarray(image.convert("RGBA").getchannel("A")).min() < 255:
        return Header(size, 4, dtype)
    return Header(size, 1 if is_grayscale(image) else 3, dtype)


def choose_pixel_format(headers: Collection[Header]) -> PixelFormat:
    dtypes = Counter(header.dtype for header in headers)
    channel_counts = Counter(header.channels for header in headers)
    if 2 * dtypes["uint8"] >= len(headers):
        if channel_counts[4] >= MIN_TRANSPARENT_FRACTION * len(headers):
            return PixelFormat(4)
        return PixelFormat(1 if set(channel_counts) == {1} else 3)
    if "uint8" in dtypes or len({np.dtype(name).kind == "f" for name in dtypes}) > 1:
        counts = ", ".join(f"{count:,} of {name}" for name, count in dtypes.most_common())
        raise MixedUnitsError(f"The images differ in their units: {counts}. Convert them to one bit depth.")
    return PixelFormat(max(channel_counts), np.result_type(*dtypes).name)


def describe_mixed_formats(headers: Collection[Header], chosen: PixelFormat) -> str | None:
    """A log message, if some files are converted."""
    counts = Counter(
        CHANNEL_NAMES[header.channels] if header.dtype == "uint8" and header.channels in CHANNEL_NAMES
        else f"{header.channels}-channel {header.dtype}"
        for header in headers
    )  # fmt: skip
    if len(counts) == 1:
        return None
    found = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
    compositing = ", composited on white" if "transparent" in counts and chosen.channels != 4 else ""
    return f"The images are mixed ({found}). Reading all with {chosen.channels} channel(s){compositing}."


def read_category_ids(image: OpenImage, *, use_palette_indices: bool = True) -> Array:
    """(H, W, C) values, of one channel if the file can be a segmentation map. A palette may be pixel art."""
    if not isinstance(image, Image.Image):
        return image
    if not use_palette_indices and image.mode in ("1", "P"):
        return np.asarray(image.convert("RGBA"))
    values = np.atleast_3d(np.asarray(apply_orientation(image, get_orientation(image))))
    return values[..., :1] if (values == values[..., :1]).all() else values


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    """Prepare a wider image among 8-bit ones for `resize_and_crop`, which scales 0 to 65,535 to 8 bits."""
    dtype = get_dtype(image)
    if dtype not in ("uint16", "int32"):
        return image
    values = np.asarray(image)
    peak = int(values.max()) * (256 if values.dtype == np.uint8 else 1)
    if dtype == "int32" and values.min() >= 0 and peak <= 255:
        return image.convert("L")
    if 0 < peak < TWELVE_BIT_LEVELS:
        raise MixedUnitsError(
            f"Among 8-bit images is one of {dtype} that reaches only {peak:,}, so its bit depth is unknown. "
            "Convert the images to one bit depth."
        )
    return correct_polarity(image)
