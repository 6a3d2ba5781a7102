"""Arrow record batches to a table's values, labels, conditions and schema."""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from isofm.data.cells import Cells
from isofm.data.columns import Column, FrameLibrary, TableSchema
from isofm.data.identifiers import is_identifier
from isofm.data.labels import MISSING_LABELS
from isofm.data.numerals import DecimalMark, infer_table_mark
from isofm.data.selection import Selection
from isofm.data.storage import Array, concatenate_on_disk, iter_chunks, open_temporary_file
from isofm.data.structure import infer_structure
from isofm.utils.errors import IsofmError, format_names, format_parameter, log

DELIMITER_KEY = b"delimiter"  # in the metadata of record batches that come from a CSV


def read_table(
    header: Sequence[str], batches: Iterable[Any], selection: Selection, library: FrameLibrary | None = None
) -> dict[str, Any]:
    """Return arrays keyed as in an .npz and, under `table`, the schema's fields for a table.

    `library` is that of the data frame from which `batches` come.
    """
    like = selection.like.table if selection.like else None
    if like and selection.like:
        selection = _select_like(header, selection)
    names = selection.select_columns(header)
    check_unique_names(names)
    table = _spill_to_disk(batch.select([*map(header.index, names)]) for batch in batches)
    label, conditions = selection.label_column, selection.condition_columns
    if selection.unconditional:
        names, label, conditions = [name for name in names if name not in (label, *conditions)], None, ()
    if like and selection.like:
        names = [name for name in selection.like.columns if name in names]

    columns, values = _parse_columns(table, [name for name in names if name != label], selection)
    generated = [index for index, column in enumerate(columns) if column.name not in conditions]
    if not generated:
        raise IsofmError(f"No column is left to generate: the table has only {format_names(header)}.")
    parsed_names = [column.name for column in columns]
    condition_indices = [*map(parsed_names.index, conditions)]
    labels = None if label is None else _parse_labels(label, table[label], selection)
    is_kept = _find_usable_rows(columns, values, labels, selection)
    data = concatenate_on_disk(
        rows[is_kept[start : start + len(rows)]][:, generated] for start, rows in iter_chunks(values)
    )

    generated_columns = tuple(columns[index] for index in generated)
    fields: dict[str, Any] = {
        "columns": [name for name in names if name == label or name in parsed_names],
        "label_column": label,
        "condition_columns": conditions,
    }
    if selection.is_numeric:
        fields["integer_columns"] = [column.type == "integer" for column in generated_columns]
    elif like:
        fields["table"] = like.model_copy(update={"columns": generated_columns})
    else:
        is_csv = DELIMITER_KEY in (table.schema.metadata or {})
        fields["table"] = TableSchema(
            columns=generated_columns,
            conditions=tuple(columns[index] for index in condition_indices),
            frame_library=library,
            arrow_schema=None if is_csv else base64.b64encode(table.schema.serialize()).decode(),
            **infer_structure(generated_columns, data),
        )
    return {
        "data": data,
        "labels": None if labels is None else labels[is_kept],
        "classes": None if labels is None else _sort_classes(labels[is_kept]),
        "condition": values[:, condition_indices][is_kept] if conditions else None,
        "table": fields,
    }


def check_unique_names(names: Sequence[str]) -> None:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise IsofmError(
            f"More than one column is named {format_names(duplicates)}. Give each a unique name."
        )


def infer_decimal_mark(table: Any) -> DecimalMark | None:
    """The decimal mark for the columns of an Arrow table that do not show their own."""
    cells = (Cells(name, table[name]) for name in table.column_names if _is_text(table[name].type))
    delimiter = (table.schema.metadata or {}).get(DELIMITER_KEY)
    return infer_table_mark((column.text for column in cells), expects_point=delimiter != b";")


def iter_parquet_batches(
    files: Sequence[Path], batch_size: int, columns: list[str] | None = None
) -> Iterator[Any]:
    header = pq.read_schema(files[0]).names
    for path in files:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if file.schema_arrow.names != header:
                raise IsofmError(
                    f"{str(path)!r} and {files[0].name!r} differ in their columns. Pass one file."
                )
            yield from file.iter_batches(batch_size, columns=columns)


def _is_text(arrow_type: Any) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _select_like(header: Sequence[str], selection: Selection) -> Selection:
    """Select the columns of `selection.like`, in their roles."""
    like = selection.like
    assert like is not None
    if absent := [name for name in like.columns if name not in header]:
        raise IsofmError(f"Expected the columns {format_names(like.columns)}, but {absent[0]!r} is absent.")
    return replace(
        selection,
        label_column=like.label_column,
        condition_columns=like.condition_columns,
        skip_columns=[name for name in header if name not in like.columns],
        column_types={},
        is_numeric=False,
    )


def _spill_to_disk(batches: Iterator[Any]) -> Any:
    """A memory-mapped Arrow table, so that only the column being parsed is in memory."""
    first = next(filter(len, batches), None)
    if first is None:
        raise IsofmError("The table has no rows.")
    with open_temporary_file() as file:
        with pa.ipc.new_stream(file, first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch if batch.schema == first.schema else batch.cast(first.schema))
        file.flush()
        return pa.ipc.open_stream(pa.py_buffer(np.memmap(file, np.uint8, "r"))).read_all()


def _parse_columns(table: Any, names: Sequence[str], selection: Selection) -> tuple[list[Column], Array]:
    """The descriptions and the (N, C) values of the columns `names`, without identifiers."""
    like = selection.like.table if selection.like else None
    like_columns = {column.name: column for column in (*like.columns, *like.conditions)} if like else {}
    table_mark = infer_decimal_mark(table)
    columns: list[Column] = []
    identifiers: list[str] = []

    def iter_values() -> Iterator[Array]:
        for name in names:
            cells = Cells(name, table[name], is_format_1=selection.is_format_1)
            column_type = selection.column_types.get(name)
            if column_type is None and name not in like_columns:
                cells.check_total_row()
            if selection.is_numeric or name in selection.condition_columns:
                column_type = column_type if column_type in ("integer", "continuous") else "number"
            if name in like_columns:
                column, values = cells.parse_like(like_columns[name], table_mark)
            elif column_type is None and is_identifier(cells, column_type := cells.infer_type()):
                identifiers.append(name)
                continue
            else:
                assert column_type is not None
                column, values = cells.parse(column_type, table_mark)
            columns.append(column)
            yield values[None]

    values = concatenate_on_disk(iter_values()).T
    if identifiers:
        log.warning(
            f"Leaving out {format_names(identifiers, 50)}: identifiers and free text are never copied to "
            "the output. To keep such a column, give its type, as in "
            f"{format_parameter('column_types', [f'{identifiers[0]}=category'])}."
        )
    return columns, values


def _parse_labels(name: str, column: Any, selection: Selection) -> Array:
    """(N,) class names, with "" where one is missing."""
    if selection.is_format_1:
        return np.array(pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("").to_pylist())
    cells = Cells(name, column)
    labels: Array = np.array([*cells.text.to_pylist(), ""])[cells.indices]
    return labels


def _sort_classes(labels: Array) -> Array | None:
    """The classes, if one is spelled like a missing label and so must be declared."""
    classes: Array = np.unique(labels)
    return None if MISSING_LABELS.isdisjoint(classes.tolist()) else classes


def _find_usable_rows(
    columns: Sequence[Column], values: Array, labels: Array | None, selection: Selection
) -> Array:
    """A mask of the rows to keep. Labels and conditions must be present, and no value may be infinite."""
    masks = (
        (column.name, ~np.isfinite(cells) if _must_be_present(column, selection) else np.isinf(cells))
        for column, cells in zip(columns, values.T, strict=True)
    )
    is_kept = np.ones(len(values), bool)
    for name, is_unusable in (*masks, *([] if labels is None else [(selection.label_column, labels == "")])):
        if is_unusable.any() and not selection.skip_incomplete:
            raise IsofmError(
                f"Column {name!r} is empty or not finite in data row {is_unusable.argmax() + 1:,}. "
                f"Skip such rows with {format_parameter('skip_incomplete')}, "
                f"or the column with {format_parameter('skip_columns')}."
            )
        is_kept &= ~is_unusable
    if not is_kept.any():
        raise IsofmError(
            f"The table has no complete rows. Skip its empty columns with {format_parameter('skip_columns')}."
        )
    if not is_kept.all():
        log.warning(f"Skipping {(~is_kept).sum():,} incomplete row(s), which leaves {is_kept.sum():,}.")
    return is_kept


def _must_be_present(column: Column, selection: Selection) -> bool:
    return selection.is_numeric or selection.skip_incomplete or column.name in selection.condition_columns
