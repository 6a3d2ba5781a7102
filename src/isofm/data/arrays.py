"""The conversion of arrays to a `Dataset`, the last step of every reader."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from isofm.data import limits
from isofm.data.annotations import to_caption_array
from isofm.data.dataset import Dataset
from isofm.data.decoding import resize_condition_images, resize_images
from isofm.data.fields import compute_display_range, infer_channels_last, is_channels_first, is_field_shape
from isofm.data.images import get_condition_size
from isofm.data.labels import index_labels
from isofm.data.numeric import check_finite, to_numeric_array, to_uint8_if_integer
from isofm.data.numeric import to_numpy as to_numpy
from isofm.data.options import ImageOptions, Size
from isofm.data.schema import ConditionImage, Schema, check_shape
from isofm.data.segmentation import find_category_ids, is_segmentation_array
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_names, format_parameter, log

ARRAY_KEYS = ("images", "data", "labels", "classes", "condition", "captions", "condition_images")
CONDITION_IMAGE_PREFIX = "condition_images_"  # followed by the condition's name
DEFAULT_CONDITION_NAME = "image"
CHANNEL_COUNTS = (1, 3, 4)


def create_dataset(arrays: Mapping[str, Any], options: ImageOptions) -> Dataset:
    """Validate `arrays`, keyed as in an .npz, and infer the schema.

    Readers add two keys: `table` holds a table's schema fields, and `decoded` marks images that come from
    files, which are channels last and already resized. Its value is whether they are segmentation maps.
    """
    if ("images" in arrays) == ("data" in arrays):
        raise IsofmError(
            "The examples must be under one key, `images` (uint8, N x H x W x C) or `data` (N x ...), "
            f"but the keys are: {format_names([str(key) for key in arrays]) or 'none'}."
        )
    if unused := [
        str(key) for key in arrays if not is_array_key(str(key)) and key not in ("table", "decoded")
    ]:
        log.warning(f"Ignoring {format_names(unused)}: the supported keys are {', '.join(ARRAY_KEYS)}.")

    examples, fields, source_size = _convert_examples(arrays, options)
    labels = captions = None
    if arrays.get("labels") is not None:
        labels, classes, numbered = index_labels(to_numpy(arrays["labels"]), arrays.get("classes"))
        counts = np.bincount(labels, minlength=len(classes)).tolist()
        fields.update(classes=classes, class_counts=counts, numbered_classes=numbered)
    if arrays.get("captions") is not None and not options.is_format_1:
        captions = to_caption_array(arrays["captions"])
        fields.update(has_captions=captions is not None)
    condition, condition_images = _convert_conditions(arrays, source_size, options)
    if condition is not None:
        fields.update(condition_size=condition.shape[1])
    for name, rows in {"labels": labels, "condition": condition, "captions": captions}.items():
        _check_row_count(name, rows, len(examples))

    schema = Schema.model_validate({"shape": examples.shape[1:], "dtype": examples.dtype.name, **fields})
    for name, images in condition_images.items():
        _check_row_count(CONDITION_IMAGE_PREFIX + name, images, len(examples))
        if source_size and "decoded" not in arrays:
            size = get_condition_size([(source_size, images.shape[1:3])], schema.image_shape[:2])
            condition_images[name] = resize_condition_images(images, size)
    return Dataset(
        examples,
        labels,
        condition,
        describe_images(schema, examples, condition_images),
        captions,
        condition_images,
    )


def describe_images(schema: Schema, examples: Array, condition_images: Mapping[str, Array]) -> Schema:
    """`schema` with the shapes and the display range of these arrays."""
    descriptions = tuple(
        ConditionImage.model_validate({"name": name, "shape": images.shape[1:], "dtype": images.dtype.name})
        for name, images in condition_images.items()
    )
    display_range = compute_display_range(schema.to_channels_last(examples)) if schema.kind == "field" else ()
    return schema.model_copy(
        update={"shape": examples.shape[1:], "condition_images": descriptions, "display_range": display_range}
    )


def is_array_key(key: str) -> bool:
    return key in ARRAY_KEYS or key.startswith(CONDITION_IMAGE_PREFIX)


def infer_array_key(array: Array) -> str:
    """The key for an unnamed array: `images` if it is uint8 and shaped like images, otherwise `data`."""
    shape = array.shape[1:]
    is_grayscale = len(shape) == 2 and min(shape) >= 8
    has_channel_axis = len(shape) == 3 and (shape[0] in CHANNEL_COUNTS or shape[2] in CHANNEL_COUNTS)
    return "images" if array.dtype == np.uint8 and (is_grayscale or has_channel_axis) else "data"


def _convert_examples(
    arrays: Mapping[str, Any], options: ImageOptions
) -> tuple[Array, dict[str, Any], Size | None]:
    """The examples, their schema fields and, if they are images or fields, their size before resizing."""
    key = "images" if "images" in arrays else "data"
    examples = to_numeric_array(arrays[key], key)
    shape, table = examples.shape[1:], dict(arrays.get("table") or {})
    if options.layout not in ("sequence", "array"):
        if "decoded" in arrays:
            return examples, _describe_kind(examples, arrays["decoded"]), shape[:2]
        is_declared = key == "images" or options.layout in ("image", "segmentation")
        if is_declared or (options.layout == "auto" and is_field_shape(shape)):
            if not is_declared and len(shape) == 2:
                log.info(
                    f"Reading each {shape[0]} x {shape[1]} example as an image. For time steps x channels, "
                    f"set {format_parameter('layout', 'sequence')}."
                )
            return _convert_images(examples, key, options)

    if options.layout == "sequence" and len(shape) != 2:
        raise IsofmError(
            f"{format_parameter('layout', 'sequence')} needs N x T x C, but the shape is {examples.shape}."
        )
    if options.size is not None:
        raise IsofmError(
            f"{format_parameter('resolution')} applies to images, but examples of shape {shape} are read as "
            f"arrays. If they are images, set {format_parameter('layout', 'image')}."
        )
    check_shape("array", shape)
    if "table" not in table:  # NaN is a missing cell
        check_finite(examples, key)
    return examples, table | {"kind": "table" if table else "array"}, None


def _convert_images(examples: Array, key: str, options: ImageOptions) -> tuple[Array, dict[str, Any], Size]:
    """Pixels become channels last, and by default small. Other examples keep their layout and size."""
    shape = examples.shape[1:]
    if len(shape) not in (2, 3):
        raise IsofmError(
            f"Images must be N x H x W, N x H x W x C or N x C x H x W, but the shape is {examples.shape}."
        )
    check_finite(examples, key)
    if key == "images" and (examples.dtype not in (np.uint16, bool) or options.is_format_1):
        examples = to_uint8_if_integer(examples)
    has_pixel_channels = len(shape) == 2 or bool({shape[0], shape[2]} & {*CHANNEL_COUNTS})
    is_pixels = key == "images" and examples.dtype == np.uint8 and has_pixel_channels
    channels_first = (
        len(shape) == 3 and shape[2] not in CHANNEL_COUNTS if is_pixels else is_channels_first(shape)
    )
    images = (
        np.moveaxis(examples, 1, 3)
        if channels_first
        else examples[..., None]
        if len(shape) == 2
        else examples
    )
    source_size = images.shape[1:3]
    is_segmentation = options.layout == "segmentation" or (
        options.layout == "auto" and is_segmentation_array(images)
    )
    if is_pixels or options.size:
        channels = min(images.shape[3], 3) if options.is_format_1 else None
        images = resize_images(images, options.size, channels, is_segmentation=is_segmentation)
    if is_pixels:
        return images, _describe_kind(images, is_segmentation), source_size
    if options.size:
        examples = (
            np.moveaxis(images, 3, 1) if channels_first else images[..., 0] if len(shape) == 2 else images
        )
    fields = _describe_kind(images, is_segmentation) if is_segmentation else {"kind": "field"}
    check_shape("field", examples.shape[1:])
    return examples, fields | {"channels_first": channels_first}, source_size


def _describe_kind(images: Array, is_segmentation: bool) -> dict[str, Any]:
    """The schema fields of (N, H, W, C) `images`."""
    if not is_segmentation:
        return {
            "kind": "image" if images.dtype == np.uint8 and images.shape[3] in CHANNEL_COUNTS else "field"
        }
    ids = find_category_ids(images)
    log.info(
        f"Reading segmentation maps of {len(ids)} categories. For intensities, "
        f"set {format_parameter('layout', 'image')}."
    )
    return {"kind": "segmentation", "category_ids": ids}


def _convert_conditions(
    arrays: Mapping[str, Any], example_size: Size | None, options: ImageOptions
) -> tuple[Array | None, dict[str, Array]]:
    """The (N, size) condition vectors or None, and the (N, H, W, C) condition images by name."""
    named = {} if options.is_format_1 else _collect_condition_images(arrays)
    condition = None
    if arrays.get("condition") is not None:
        condition = to_numeric_array(arrays["condition"], "condition")
        may_be_image = DEFAULT_CONDITION_NAME not in named and not options.is_format_1
        if may_be_image and example_size and _is_aligned_image(condition, example_size):
            named[DEFAULT_CONDITION_NAME], condition = condition, None
        else:
            size = math.prod(condition.shape[1:])
            remedy = "Embed it first or, if it is an image, store it as `condition_images`."
            limits.check_limit(limits.CONDITION_VALUES, size, "values in a condition", remedy)
            condition = condition.reshape(len(condition), size)
            check_finite(condition, "condition")
    return condition, {name: _convert_condition_image(name, named[name]) for name in sorted(named)}


def _collect_condition_images(arrays: Mapping[str, Any]) -> dict[str, Any]:
    given = arrays.get("condition_images")
    named = dict(given) if isinstance(given, Mapping) else {DEFAULT_CONDITION_NAME: given}
    for key, images in arrays.items():
        if str(key).startswith(CONDITION_IMAGE_PREFIX):
            named[key.removeprefix(CONDITION_IMAGE_PREFIX)] = images
    return {str(name): images for name, images in named.items() if images is not None}


def _convert_condition_image(name: str, values: Any) -> Array:
    if name in ("", "vector"):
        raise IsofmError(f"A condition image cannot be named {name!r}, which is reserved. Rename it.")
    images = to_numeric_array(values, CONDITION_IMAGE_PREFIX + name)
    if images.ndim not in (3, 4):
        raise IsofmError(
            f"The condition image {name!r} must be N x H x W, N x H x W x C or N x C x H x W, "
            f"but has shape {images.shape}."
        )
    check_finite(images, CONDITION_IMAGE_PREFIX + name)
    return infer_channels_last(to_uint8_if_integer(images) if images.dtype == bool else images)


def _is_aligned_image(condition: Array, example_size: Size) -> bool:
    """Whether `condition` has the examples' aspect ratio, which a pose matrix or token embeddings lack."""
    if condition.ndim not in (3, 4):
        return False
    height, width = size = infer_channels_last(condition).shape[1:3]
    has_same_aspect = abs(height * example_size[1] - width * example_size[0]) < max(example_size)
    return size == example_size or (has_same_aspect and (min(size) > 4 or condition.ndim == 4))


def _check_row_count(name: str, rows: Array | None, example_count: int) -> None:
    if rows is not None and len(rows) != example_count:
        raise IsofmError(f"There are {example_count:,} examples, but `{name}` has {len(rows):,} rows.")
