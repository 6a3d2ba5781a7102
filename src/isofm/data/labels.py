"""Conversion between stored labels (integers or strings) and indices into a list of class names."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from isofm.data import limits
from isofm.data.numeric import to_numpy
from isofm.data.schema import Schema
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_parameter

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
MISSING_LABELS = {HIVE_NULL, "", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL"}


def find_missing_labels(labels: Any, classes: Any = None) -> Array:
    """(N,) bool. A name in `classes` is never missing, and -1 is missing where labels index into them."""
    values = np.asarray(labels, object) if isinstance(labels, list | tuple) else to_numpy(labels)
    if values.shape[1:] not in ((), (1,)) or values.ndim == 0:
        return np.zeros(0, bool)  # `index_labels` rejects the shape
    values, is_masked = np.asarray(values).ravel(), np.ma.getmaskarray(values).ravel()
    declared = np.array([], int) if classes is None else _to_integers_or_strings(classes, "classes")
    markers = (MISSING_LABELS | ({"-1", "-1.0"} if declared.dtype.kind == "U" else set())) - {
        *map(str, declared)
    }
    if values.dtype.kind in "iu" and "-1" not in markers:
        return is_masked
    if values.dtype.kind == "O":
        texts = np.array(["" if value is None else str(value) for value in values])
    else:
        texts = (
            np.strings.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values.astype(str)
        )
    is_missing: Array = np.isin(np.strings.strip(texts), list(markers)) | is_masked
    return is_missing


def index_labels(labels: Any, classes: Any = None) -> tuple[Array, tuple[str, ...], bool]:
    """Return the (N,) int64 class indices, the class names, and whether `labels` were already indices.

    `classes` lists every class. If it contains strings and `labels` are integers, they index into it.
    """
    values = _to_integers_or_strings(labels, "labels")
    unique_labels, inverse = np.unique(values, return_inverse=True)
    remedy = f"Store a continuous quantity as `condition`, or set {format_parameter('unconditional')}."
    observed_labels = [str(value) for value in unique_labels[: limits.CLASSES + 1].tolist()]
    declared_classes = None if classes is None else _to_integers_or_strings(classes, "classes")
    limits.check_limit(
        limits.CLASSES,
        len(unique_labels if declared_classes is None else declared_classes),
        "classes",
        remedy,
    )
    names = (
        sort_class_names(observed_labels)
        if declared_classes is None
        else [str(name) for name in declared_classes.tolist()]
    )
    if "" in names or len(set(names)) < len(names):
        raise IsofmError("A class name is empty or listed twice. Give each class a unique name.")

    numbered = (
        declared_classes is not None and declared_classes.dtype.kind == "U" and values.dtype.kind != "U"
    )
    indices = {str(i) if numbered else name: i for i, name in enumerate(names)}
    if unknown := [label for label in observed_labels if label not in indices]:
        raise IsofmError(f"The label {unknown[0]!r} is not among the {len(names)} entries of `classes`.")
    return np.array([indices[label] for label in observed_labels], np.int64)[inverse], tuple(names), numbered


def get_class_array(schema: Schema) -> Array:
    """The `classes` of an .npz: integers if they are the original label values, otherwise strings."""
    labels_are_integers = _are_all_integers(schema.classes) and not schema.numbered_classes
    return np.array(schema.classes).astype(np.int64 if labels_are_integers else str)


def get_original_labels(schema: Schema) -> Array:
    """Class index -> the label value that the source used for that class."""
    return (
        np.arange(len(schema.classes), dtype=np.int64) if schema.numbered_classes else get_class_array(schema)
    )


def _are_all_integers(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)


def sort_class_names(names: list[str]) -> list[str]:
    return sorted(names, key=int) if _are_all_integers(names) else sorted(names)


def _to_integers_or_strings(array_like: Any, name: str) -> Array:
    values = np.asarray(array_like)
    if values.dtype.kind == "O":
        values = np.array(values.tolist())
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim != 1:
        raise IsofmError(
            f"`{name}` needs one value per row, but has shape {values.shape}. "
            "Take the argmax of one-hot labels, or store vectors as `condition`."
        )
    if values.dtype.kind in "iuU":
        return values
    if values.dtype.kind == "S":
        return np.strings.decode(values, "utf-8", "replace")
    is_integer = np.zeros(len(values), bool)
    if values.dtype.kind in "bf":
        is_integer = np.isfinite(values) & (values == np.trunc(values.astype(np.float64)))
    if not is_integer.all():
        row = is_integer.argmin()
        raise IsofmError(
            f"{name}[{row}] is {values[row]}, but a class is an integer or a string. "
            "Store a continuous quantity as `condition`."
        )
    return values.astype(np.int64)
