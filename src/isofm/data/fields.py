"""Fields, which are images in any dtype and units: recognition by shape, and conversion for display."""

import numpy as np

from isofm.data import limits
from isofm.data.schema import Schema
from isofm.data.segmentation import create_palette
from isofm.data.storage import Array, iter_chunks


def is_channels_first(shape: tuple[int, ...]) -> bool:
    """Of three axes, the first is the channel axis unless the last is the shortest."""
    return len(shape) == 3 and shape[2] >= min(shape[:2])


def infer_channels_last(batch: Array) -> Array:
    """A view of (N, H, W), (N, C, H, W) or (N, H, W, C) as (N, H, W, C)."""
    if batch.ndim == 3:
        return batch[..., None]
    return np.moveaxis(batch, 1, 3) if is_channels_first(batch.shape[1:]) else batch


def is_field_shape(shape: tuple[int, ...]) -> bool:
    """Whether an example of `shape` is more likely an image than a sequence or another array."""
    if len(shape) not in (2, 3) or max(shape) > limits.IMAGE_SIDE:
        return False
    short, long = sorted(shape[1:] if is_channels_first(shape) else shape[:2])
    if len(shape) == 3 or short == long:
        return short >= 8
    # A sequence, T x C, has few channels, or far fewer channels than time steps.
    return short >= 64 or (short >= 24 and long <= 2 * short)


def compute_display_range(images: Array) -> tuple[tuple[float, float], ...]:
    """The (low, high) of each channel of (N, H, W, C) `images`."""
    lows, highs = zip(
        *((chunk.min((0, 1, 2)), chunk.max((0, 1, 2))) for _, chunk in iter_chunks(images)), strict=True
    )
    low, high = np.min(lows, 0).astype(float), np.max(highs, 0).astype(float)
    if (2 * (high - low) >= high.max() - low.min()).all():  # one unit: separate ranges would shift colors
        low[:], high[:] = low.min(), high.max()
    return tuple(zip(low.tolist(), high.tolist(), strict=True))


def to_display_images(examples: Array, schema: Schema) -> Array:
    """(N, H, W, C) uint8 for display. A field's channels are RGB if it has three, or else side by side."""
    if schema.is_image:
        return examples
    images = schema.to_channels_last(examples)
    if schema.category_ids:
        colors: Array = create_palette()[images[..., 0].astype(np.uint8)]
        return colors
    low, high = np.transpose(schema.display_range or compute_display_range(images))
    levels: Array = np.rint(255 * ((images - low) / np.where(high > low, high - low, 1)).clip(0, 1))
    if levels.shape[3] != 3:
        levels = levels.swapaxes(2, 3).reshape(*levels.shape[:2], -1, 1)
    return levels.astype(np.uint8)


def is_lossless_in_png(schema: Schema) -> bool:
    return schema.kind != "field" or (schema.dtype in ("uint8", "uint16") and schema.image_shape[2] == 1)


def to_png_images(examples: Array, schema: Schema) -> Array:
    """(N, H, W, C) with the examples' own values if a PNG can store them, or else as displayed."""
    if is_lossless_in_png(schema):
        return schema.to_channels_last(examples.astype(np.uint8) if schema.category_ids else examples)
    return to_display_images(examples, schema)
