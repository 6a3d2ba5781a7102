"""The columns that accompany images, in a metadata file or in Parquet: label, caption and condition."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from isofm.data.dataset import Dataset
from isofm.data.decoding import DecodedImages
from isofm.data.labels import find_missing_labels
from isofm.data.numeric import to_numpy
from isofm.data.selection import Selection
from isofm.data.storage import Array, select_rows
from isofm.utils.errors import IsofmError, format_names, format_parameter, log

LABEL_COLUMNS = ("label", "labels")
FALLBACK_LABEL_COLUMNS = ("class", "class_name", "category")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description")


def read_annotations(
    names: Sequence[str],
    read_column: Callable[[str], list[Any]],
    selection: Selection,
    class_columns: Collection[str] = (),
) -> tuple[dict[str, list[Any]], str | None]:
    """Return the values of the columns among `names` by .npz key, and the name of the label column."""
    if selection.unconditional:
        return {}, None
    label = selection.label_column or infer_label_column(names, class_columns)
    other_names = [name for name in names if name != label]
    columns = {"labels": label, "captions": _infer_caption_column(other_names, read_column)}
    if "condition" in other_names and isinstance(read_column("condition")[0], list | float | int):
        columns["condition"] = "condition"
    if unused := [name for name in names if name not in columns.values()]:
        remedy = "" if label else f" {format_parameter('label_column')} selects one as the class."
        log.info(f"Ignoring the column(s) {format_names(unused)}.{remedy}")
    return {key: read_column(name) for key, name in columns.items() if name is not None}, label


def get_annotation_columns(batch: Dataset) -> dict[str, list[Any]]:
    """The captions and condition vectors of `batch`, under the names that `read_annotations` reads."""
    columns = {"text": batch.captions, "condition": batch.condition}
    return {name: rows.tolist() for name, rows in columns.items() if rows is not None}


def check_complete(
    is_missing: Array, subject: str, describe_row: Callable[[int], str], selection: Selection
) -> Array:
    """Return the mask of the rows to keep. Rows that lack `subject` are an error unless they are skipped."""
    if is_missing.any():
        first = describe_row(int(is_missing.argmax()))
        message = f"{is_missing.sum():,} example(s) with no {subject}, first {first}"
        if is_missing.all():
            raise IsofmError(
                f"Found {message}. That is all of them. Set {format_parameter('unconditional')}."
            )
        if not selection.skip_incomplete:
            raise IsofmError(
                f"Found {message}. Set {format_parameter('skip_incomplete')} to skip them, "
                f"or {format_parameter('unconditional')}."
            )
        log.warning(f"Skipping {message}.")
    return ~is_missing


def skip_unlabeled_rows(arrays: Mapping[str, Any], selection: Selection) -> dict[str, Any]:
    """`arrays`, keyed as in an .npz, without the rows whose label is missing. See `check_complete`."""
    is_missing = find_missing_labels(arrays["labels"], arrays.get("classes"))
    if not is_missing.any():
        return dict(arrays)
    if selection.may_lack_labels and is_missing.all() and not arrays.get("table"):
        return {key: values for key, values in arrays.items() if key not in ("labels", "classes")}
    mask = check_complete(is_missing, "label", lambda row: f"data row {row + 1:,}", selection)

    def select_labeled(key: str, values: Any) -> Any:
        if isinstance(values, Mapping) and key == "condition_images":
            return {name: select_labeled("", images) for name, images in values.items()}
        if key in ("classes", "table", "decoded") or values is None or len(values) != len(mask):
            return values
        if isinstance(values, list | tuple):
            return list(compress(values, mask))
        return select_rows(to_numpy(values), mask)

    return {key: select_labeled(key, values) for key, values in arrays.items()}


def gather_rows(
    examples: DecodedImages, conditions: Mapping[str, DecodedImages], columns: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
    """Arrays by .npz key, without the rows in which an image is unreadable."""
    mask = np.all([images.is_readable for images in (examples, *conditions.values())], axis=0)
    return {
        "images": select_rows(examples.pixels, mask[examples.is_readable]),
        "condition_images": {
            name: select_rows(images.pixels, mask[images.is_readable]) for name, images in conditions.items()
        },
        **{key: list(compress(values, mask)) for key, values in columns.items()},
        "decoded": examples.is_segmentation,
    }


def infer_label_column(names: Sequence[str], class_columns: Collection[str]) -> str | None:
    candidates = [name for name in names if name in class_columns or name.lower() in LABEL_COLUMNS]
    candidates = candidates or [name for name in names if name.lower() in FALLBACK_LABEL_COLUMNS]
    if len(candidates) > 1:
        raise IsofmError(
            f"Several columns contain classes: {format_names(candidates)}. "
            f"Set {format_parameter('label_column')} or {format_parameter('unconditional')}."
        )
    return candidates[0] if candidates else None


def to_caption_array(values: Any) -> Array | None:
    """(N,) str objects, with "" for a missing caption and the first of several. None if all are missing."""
    if isinstance(values, str | bytes):
        raise IsofmError("`captions` needs one string for each example, but is a single string.")
    captions = [_to_caption(value) for value in values]
    if None in captions:
        raise IsofmError(f"`captions` must be strings, but captions[{captions.index(None)}] is not one.")
    if missing_count := captions.count(""):
        log.warning(f"{missing_count:,} of the {len(captions):,} examples have no caption.")
    return np.array(captions, object) if any(captions) else None


def _to_caption(value: Any) -> str | None:
    """The caption in a cell, or None if the cell is not text."""
    if isinstance(value, list | tuple | np.ndarray):
        value = value[0] if len(value) else None
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if value is None or value != value:  # pandas stores a missing string as NaN
        return ""
    return " ".join(value.split()) if isinstance(value, str) else None


def _infer_caption_column(names: Sequence[str], read_column: Callable[[str], list[Any]]) -> str | None:
    """The text column with a conventional name, or else the only one that contains varied phrases."""
    for conventional_name in CAPTION_COLUMNS:
        for name in names:
            if name.lower() == conventional_name and None not in map(_to_caption, read_column(name)):
                return name
    candidates = [name for name in names if _contains_phrases(read_column(name))]
    if len(candidates) > 1:
        raise IsofmError(
            f"Several columns may contain captions: {format_names(candidates)}. "
            f"Exclude the others with {format_parameter('skip_columns')}."
        )
    if candidates:
        log.info(f"Reading captions from {candidates[0]!r}; {format_parameter('skip_columns')} excludes it.")
    return candidates[0] if candidates else None


def _contains_phrases(values: Sequence[Any]) -> bool:
    captions = set(map(_to_caption, values))
    phrase_count = sum(len(re.findall(r"[^\W\d]+\S*\s", caption)) >= 2 for caption in captions if caption)
    return None not in captions and phrase_count > 1 and 2 * phrase_count > len(captions)
