"""Reading a torch Dataset, item by item."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from isofm.data.annotations import gather_rows, infer_label_column
from isofm.data.arrays import infer_array_key, to_numpy
from isofm.data.decoding import decode_images, log_failures
from isofm.data.options import ImageOptions
from isofm.data.selection import Selection
from isofm.data.storage import Array, concatenate_on_disk
from isofm.utils.errors import IsofmError, format_names, log

EXAMPLE_KEYS = ("image", "images", "img", "data")
ANNOTATION_KEYS = {
    "label": "labels",
    "labels": "labels",
    "text": "captions",
    "caption": "captions",
    "condition": "condition",
}


def read_items(dataset: Any, options: ImageOptions, selection: Selection) -> dict[str, Any]:
    """Items are `x`, `(x, label)`, `(x, condition)`, `(x, label, condition)`, or a dict of those."""
    annotations: dict[str, list[Any]] = {}
    unused_keys: set[str] = set()
    example_keys, annotation_keys, classes = _describe_items(dataset, options, selection)

    def iter_examples() -> Iterator[Any]:
        annotations.clear()
        for item in (
            dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))
        ):
            example, item_annotations = _split_item(item, example_keys, annotation_keys)
            if isinstance(item, Mapping):
                unused_keys.update(map(str, item.keys() - {*example_keys, *annotation_keys}))
            for key, value in item_annotations.items():
                annotations.setdefault(key, []).append(
                    to_numpy(value) if isinstance(value, Tensor) else value
                )
            yield example

    stream = iter_examples()
    first = next(stream, None)
    if first is None:
        raise IsofmError("The Dataset has no items.")
    arrays: dict[str, Any]
    if isinstance(first, Image.Image):
        decoded = decode_images(iter_examples, options)
        log_failures(decoded.failures, lambda i: f"item {i}")
        arrays = gather_rows(decoded, {}, annotations)
    else:
        stacked = concatenate_on_disk(
            _to_checked_batch(to_numpy(first), to_numpy(x), i) for i, x in enumerate(chain([first], stream))
        )
        arrays = {infer_array_key(stacked): stacked, **annotations}
    if unused_keys:
        log.warning(f"Ignoring the item keys {format_names(sorted(unused_keys))}. Classes go under `label`.")
    return arrays | {"classes": classes}


def find_example_keys(dataset: Any) -> list[str]:
    """The columns of a Hugging Face dataset that may hold its examples."""
    features = dataset.features
    return [key for key in features if key in EXAMPLE_KEYS] or [
        key for key, feature in features.items() if type(feature).__name__ == "Image"
    ]


def _describe_items(
    dataset: Any, options: ImageOptions, selection: Selection
) -> tuple[Sequence[str], dict[str, str], Sequence[str] | None]:
    """The item keys that may hold the example, the .npz key of each other item key, and the class names."""
    example_keys: Sequence[str] = EXAMPLE_KEYS
    annotation_keys = {
        key: value for key, value in ANNOTATION_KEYS.items() if key not in selection.skip_columns
    }
    while isinstance(dataset, Subset) and not options.is_format_1:
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)  # as torchvision's datasets have
    label = selection.label_column
    features = getattr(dataset, "features", None)  # as Hugging Face's have
    if isinstance(features, Mapping) and not options.is_format_1:
        example_keys = [*find_example_keys(dataset)] or EXAMPLE_KEYS
        names = selection.select_columns(list(features))
        if not selection.unconditional:
            label = label or infer_label_column(
                names, [key for key in names if hasattr(features[key], "names")]
            )
            classes = getattr(features.get(label), "names", None)
    if label is not None and not options.is_format_1:
        annotation_keys = {key: value for key, value in annotation_keys.items() if value != "labels"}
        annotation_keys[label] = "labels"
    return example_keys, annotation_keys, classes if isinstance(classes, list | tuple) else None


def _split_item(
    item: Any, example_keys: Sequence[str], annotation_keys: Mapping[str, str]
) -> tuple[Any, dict[str, Any]]:
    if isinstance(item, Mapping):
        keys = [key for key in example_keys if key in item]
        if len(keys) != 1:
            raise IsofmError(
                f"Items need one key among {format_names(example_keys)}, "
                f"but have {format_names([*map(str, item)])}."
            )
        return item[keys[0]], {annotation_keys[key]: item[key] for key in annotation_keys if key in item}
    if not isinstance(item, tuple | list) or isinstance(item[0], int | float):
        return item, {}
    example, *rest = item
    item_annotations = {"labels" if _is_label(to_numpy(value)) else "condition": value for value in rest}
    if len(item_annotations) < len(rest):
        raise IsofmError(
            f"An item's {len(item)} elements are ambiguous. Return a dict of `data`, `label` and `condition`."
        )
    return example, item_annotations


def _is_label(value: Array) -> bool:
    return value.size == 1 and value.dtype.kind != "f"


def _to_checked_batch(first: Array, example: Array, index: int) -> Array:
    """`example` with a batch axis, after checking its shape and dtype against `first`."""
    if example.dtype.kind not in "biuf":
        raise IsofmError(
            f"Item {index} must be a tensor, an array or an image, but has dtype {example.dtype}."
        )
    if (example.shape, example.dtype) != (first.shape, first.dtype):
        raise IsofmError(
            f"Item {index} is {example.dtype} of shape {example.shape}, but the first is {first.dtype} "
            f"of shape {first.shape}. Use one shape and dtype; only PIL images may differ in size."
        )
    return example[None]
