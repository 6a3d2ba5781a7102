"""Image datasets in the Hugging Face Hub's Parquet layout: encoded images and class indices."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from isofm.data.annotations import (
    LABEL_COLUMNS,
    check_complete,
    gather_rows,
    get_annotation_columns,
    read_annotations,
)
from isofm.data.condition_images import choose_paired_size
from isofm.data.dataset import Dataset
from isofm.data.decoding import DecodedImages, decode_images_cached, log_failures
from isofm.data.fields import to_png_images
from isofm.data.images import to_pil_image
from isofm.data.labels import find_missing_labels, get_original_labels
from isofm.data.options import ImageOptions
from isofm.data.selection import Selection
from isofm.data.shards import Shards
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_names, format_parameter, suggest_name

IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def find_image_columns(schema: Any) -> list[str]:
    return [
        field.name
        for field in schema
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    ]


def read_image_rows(shards: Shards, options: ImageOptions, selection: Selection) -> dict[str, Any]:
    schema, files, classes = shards.schema, shards.files, shards.classes
    names = selection.select_columns(schema.names)
    image_columns = [name for name in find_image_columns(schema) if name in names]
    example_column, condition_columns = _select_image_columns(image_columns, options)
    names = [
        name
        for name in names
        if name in ("condition", *LABEL_COLUMNS) or _is_scalar_or_text(schema.field(name).type)
    ]
    if options.is_format_1:
        names = [name for name in names if name in (*classes, "label", "labels", selection.label_column)]

    def iter_cells(column: str) -> Iterator[Any]:
        for batch in shards.iter_batches(64, columns=[column]):
            yield from batch.column(0).to_pylist()

    class_columns = list(classes)
    if len(shards.partition_columns) == 1 and not classes and not set(LABEL_COLUMNS) & set(names):
        class_columns = shards.partition_columns
    columns, label = read_annotations(names, lambda name: [*iter_cells(name)], selection, class_columns)
    is_missing = np.zeros(shards.count_rows(), bool)
    if label is not None and options.is_format_1:
        is_missing[:] = [value is None or (label in classes and value == -1) for value in columns["labels"]]
    elif (
        label is not None
        and (missing_labels := find_missing_labels(columns["labels"], classes.get(label))).any()
    ):
        if selection.may_lack_labels and missing_labels.all():
            label = None
            del columns["labels"]
        else:
            is_missing = missing_labels
    is_complete = check_complete(
        is_missing, f"class in {label!r}", lambda i: f"data row {i + 1:,}", selection
    )
    row_numbers = np.flatnonzero(is_complete) + 1

    def decode_column(name: str, examples: DecodedImages | None = None) -> DecodedImages:
        decoded = decode_images_cached(
            lambda: ((cell or {}).get("bytes") or b"" for cell in compress(iter_cells(name), is_complete)),
            options if examples is None else ImageOptions(examples.size),
            files[0].parent,
            files,
            variant=(
                [str(file.resolve()) for file in files],
                name,
                example_column,
                np.flatnonzero(is_missing).tolist(),
            ),
            choose_size=None if examples is None else partial(choose_paired_size, examples),
        )
        log_failures(decoded.failures, lambda i: f"{name}, data row {row_numbers[i]}")
        return decoded

    examples = decode_column(example_column)
    conditions = {
        name: decode_column(name, examples) for name in condition_columns if not selection.unconditional
    }
    columns = {key: list(compress(values, is_complete)) for key, values in columns.items()}
    return gather_rows(examples, conditions, columns) | {"classes": classes.get(label or "")}


def _select_image_columns(columns: Sequence[str], options: ImageOptions) -> tuple[str, list[str]]:
    """The column of the examples, and those of the condition images."""
    conditions = [os.fspath(name) for name in options.condition_images]
    for name in conditions:
        if name not in columns:
            raise IsofmError(
                f"{format_parameter('condition_images')}: there is no image column {name!r}. "
                f"{suggest_name(name, columns)}"
            )
    examples = [name for name in columns if name not in conditions]
    if len(examples) != 1:
        raise IsofmError(
            f"Exactly one of the image columns {format_names(columns)} must contain the examples. Name the "
            f"others in {format_parameter('condition_images')} or {format_parameter('skip_columns')}."
        )
    return examples[0], conditions


def _is_scalar_or_text(data_type: Any) -> bool:
    """Other columns, such as media and embeddings, are too large to load in search of an annotation."""
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return data_type.value_type in (pa.string(), pa.large_string())
    return not pa.types.is_nested(data_type) and data_type not in (pa.binary(), pa.large_binary())


def iter_image_tables(batches: Iterable[Dataset]) -> Iterator[Any]:
    """Yield Arrow tables with an `image` column of PNGs, and the samples' labels, captions and condition."""
    for batch in batches:
        images = to_png_images(batch.examples, batch.schema)
        columns = {"image": pa.array([{"bytes": _encode_png(image)} for image in images], IMAGE_TYPE)}
        columns |= get_annotation_columns(batch)
        features: dict[str, Any] = {"image": {"_type": "Image"}}
        if batch.labels is not None and batch.schema.numbered_classes:
            columns["label"] = batch.labels
            features["label"] = {"_type": "ClassLabel", "names": batch.schema.classes}
        elif batch.labels is not None:
            columns["label"] = get_original_labels(batch.schema)[batch.labels]
        yield pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def _encode_png(image: Array) -> bytes:
    encoded = io.BytesIO()
    to_pil_image(image).save(encoded, "PNG")
    return encoded.getvalue()
