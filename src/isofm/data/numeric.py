"""Conversion of array-likes to validated NumPy arrays."""

from typing import Any

import numpy as np
import torch

from isofm.data.schema import DTYPES
from isofm.data.storage import Array, iter_chunks, map_chunks
from isofm.utils.errors import IsofmError


def to_numpy(values: Any) -> Array:
    """Convert a tensor on any device, or an array-like, to NumPy. bfloat16 becomes float32."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array: Array = np.asanyarray(values)
    except ValueError as error:
        raise IsofmError("The examples differ in shape. Pad or crop them to one shape.") from error
    return array


def to_numeric_array(values: Any, name: str) -> Array:
    """`values` with at least two axes, and a dtype, byte order and strides that torch supports."""
    array = to_numpy(values)
    if np.ma.is_masked(array):
        raise IsofmError(f"`{name}` has masked values. Remove those examples, or impute the values.")
    if array.dtype.name not in DTYPES:
        raise IsofmError(
            f"`{name}` must contain real numbers of up to 64 bits, but its dtype is {array.dtype}."
        )
    if array.ndim == 0 or array.size == 0:
        raise IsofmError(f"`{name}` contains no examples: its shape is {array.shape}.")
    if not array.dtype.isnative or min(array.strides) < 0:
        array = np.array(array, array.dtype.name, order="C")
    return array[:, None] if array.ndim == 1 else array


def check_finite(array: Array, name: str) -> None:
    for start, chunk in iter_chunks(array) if array.dtype.kind == "f" else ():
        finite = np.isfinite(chunk)
        if not finite.all():
            row, *index = (int(i) for i in np.unravel_index(finite.argmin(), chunk.shape))
            raise IsofmError(
                f"{name}{[start + row, *index]} is {'NaN' if np.isnan(chunk[row, *index]) else 'infinite'}. "
                "Remove the examples that contain such values, or impute them."
            )


def to_uint8_if_integer(images: Array) -> Array:
    """Convert integers from 0 to 255, and booleans as 0 or 255, to uint8. Other `images` are unchanged."""
    if images.dtype == bool:
        return map_chunks(lambda chunk: chunk * np.uint8(255), images)
    is_convertible = images.dtype != np.uint8 and images.dtype.kind in "iu"
    if is_convertible and all(chunk.min() >= 0 and chunk.max() <= 255 for _, chunk in iter_chunks(images)):
        return map_chunks(lambda chunk: chunk.astype(np.uint8), images)
    return images
