"""Conditions for sampling, given as text: numbers, paths, or NAME=PATH pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from isofm.data import Schema, read_condition_image
from isofm.data.labels import index_labels
from isofm.data.npz import read_npy, read_npz
from isofm.data.storage import Array
from isofm.model.request import VECTOR
from isofm.utils.errors import IsofmError, format_names, format_parameter
from isofm.utils.files import expand_path


def read_conditions(tokens: Sequence[str], schema: Schema) -> tuple[dict[str, Array], list[str] | None]:
    """The rows of each condition by name, and their class names if the vector's file has `labels`."""
    images = {image.name: image for image in schema.condition_images}
    names = [VECTOR] * bool(schema.condition_size) + list(images) or [VECTOR]
    if len(tokens) == 1 and _contains_all_conditions(tokens[0], names):
        tokens = [f"{name}={tokens[0]}" for name in names]
    grouped: dict[str, list[str]] = {}
    for token in tokens:
        name, _, value = token.partition("=")
        name, value = (name, value) if name in names and value else (names[0], token)
        grouped.setdefault(name, []).append(value)
    if tokens and len(grouped) < len(names):
        raise IsofmError(
            f"{format_parameter('condition')} needs NAME=VALUE for each of {format_names(names)}."
        )
    rows: dict[str, Array] = {}
    labels = None
    for name, values in grouped.items():
        if name == VECTOR:
            vectors, labels = _read_vectors(values, schema)
            is_one_row = vectors.size == schema.condition_size
            rows[name] = vectors.reshape(1, -1) if is_one_row else np.atleast_1d(vectors)
        else:
            rows[name] = np.concatenate([read_condition_image(value, images[name]) for value in values])
    return rows, labels


def _contains_all_conditions(token: str, names: Sequence[str]) -> bool:
    """Whether `token` is an .npz that has several conditions under their own keys, as training reads them."""
    path = expand_path(token)
    if len(names) < 2 or path.suffix.lower() != ".npz" or not path.is_file():
        return False
    keys = {VECTOR: "condition", "image": "condition_images"}
    arrays = read_npz(path)
    return all(f"condition_images_{name}" in arrays or keys.get(name) in arrays for name in names)


def _read_vectors(tokens: Sequence[str], schema: Schema) -> tuple[Any, list[str] | None]:
    path = expand_path(tokens[0])
    if len(tokens) == 1 and schema.condition_columns and path.suffix.lower() in (".csv", ".tsv", ".parquet"):
        from isofm.data.partial_tables import PartialTable

        return PartialTable(path, schema).read_conditions()
    if len(tokens) == 1 and path.suffix.lower() == ".npy":
        (rows,) = read_npy(path).values()
        return rows, None
    if len(tokens) == 1 and path.suffix.lower() == ".npz":
        arrays = read_npz(path)
        if "condition" not in arrays:
            raise IsofmError(f"{path} has no array named `condition`. Save the rows under that key.")
        if "labels" not in arrays:
            return arrays["condition"], None
        indices, classes, _ = index_labels(arrays["labels"], arrays.get("classes"))
        return arrays["condition"], [classes[index] for index in indices]
    try:
        return np.array([[float(token) for token in tokens]]), None
    except ValueError as error:
        raise IsofmError(
            f"{format_parameter('condition')} takes numbers with spaces between, or an .npy or .npz: {error}"
        ) from None
