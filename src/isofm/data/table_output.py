"""A table's values back to Arrow columns, in the source's dtypes or as its text."""

import base64
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from isofm.data import dates
from isofm.data.columns import Column, TableSchema
from isofm.data.dataset import Dataset
from isofm.data.labels import get_original_labels
from isofm.data.numerals import format_numbers
from isofm.data.storage import Array

CSV_ARROW_TYPES = {
    "continuous": pa.float64(),
    "integer": pa.int64(),
    "category": pa.string(),
    "boolean": pa.bool_(),
    "datetime": pa.timestamp("us"),
}


def iter_arrow_tables(batches: Iterable[Dataset], *, for_csv: bool = False) -> Iterator[Any]:
    """Yield Arrow tables with the source's header, or x0, x1, ..., label for vectors without one."""
    for batch in batches:
        yield convert_to_arrow(batch, for_csv=for_csv)


def convert_to_arrow(batch: Dataset, *, for_csv: bool = False) -> Any:
    """One Arrow table. With `for_csv`, the columns of a table that was read from a CSV are its text."""
    schema, table = batch.schema, batch.schema.table
    names = schema.numeric_columns or [f"x{i}" for i in range(schema.shape[0])]
    values = dict(zip(names, batch.examples.T, strict=True))
    for name, is_integer in zip(names, schema.integer_columns, strict=False):
        if is_integer:
            values[name] = values[name].astype(np.int64)
    if batch.condition is not None:
        values |= zip(schema.condition_columns, batch.condition.T, strict=False)
    if batch.labels is not None:
        values[schema.label_column or "label"] = get_original_labels(schema)[batch.labels]
    header = [name for name in schema.columns or values if name in values]
    if table is None:
        return pa.table({name: values[name] for name in header})

    source = get_source_schema(table)
    arrays = {}
    for column in table.columns:
        csv_type = pa.string() if for_csv else CSV_ARROW_TYPES[column.type]
        arrow_type = csv_type if source is None else source.field(column.name).type
        arrays[column.name] = convert_values(column, values[column.name], arrow_type)
    for name in set(header) - set(arrays):
        arrays[name] = pa.array(values[name])
    if source is None:
        return pa.table({name: arrays[name] for name in header})
    if schema.label_column in arrays:
        label = Column(name=schema.label_column, type="category", categories=schema.classes)
        arrays[label.name] = convert_values(
            label, np.asarray(batch.labels, float), source.field(label.name).type
        )
    fields = [source.field(name).with_type(arrays[name].type) for name in header]
    return pa.table([arrays[name] for name in header], schema=pa.schema(fields, source.metadata))


def get_source_schema(table: TableSchema) -> Any:
    """The Arrow schema of the source, or None if it was a CSV."""
    return table.arrow_schema and pa.ipc.read_schema(pa.py_buffer(base64.b64decode(table.arrow_schema)))


def convert_values(column: Column, values: Array, arrow_type: Any) -> Any:
    """(N,) values of `column` -> an Arrow array of `arrow_type`."""
    is_missing = np.isnan(values)
    if pa.types.is_null(arrow_type) or (
        is_missing.all() and not column.missing_text and not column.categories
    ):
        return pa.nulls(len(values), arrow_type)
    is_text = arrow_type in (pa.string(), pa.large_string(), pa.string_view())
    present = np.nan_to_num(values)
    if column.is_categorical:
        indices = pa.array(present.astype(np.int64), mask=is_missing)
        categories = pa.array(column.categories, pa.string())
        if pa.types.is_dictionary(arrow_type):
            value_type = arrow_type.value_type  # Parquet cannot write a dictionary of string views
            dictionary = categories.cast(pa.large_string() if value_type == pa.string_view() else value_type)
            return pa.DictionaryArray.from_arrays(
                indices.cast(arrow_type.index_type), dictionary, ordered=arrow_type.ordered
            )
        if pa.types.is_boolean(arrow_type):
            categories = pc.match_substring_regex(categories, "(?i)^[ty1]")
        cells = categories.take(indices)
    elif column.type == "datetime":
        if pa.types.is_temporal(arrow_type) or column.date_format is None:
            return dates.convert_to_timestamps(values, None if is_text else arrow_type).cast(arrow_type)
        cells = dates.format_dates(present, column.date_format, column.decimals)
    elif is_text or pa.types.is_decimal(arrow_type):
        cells = format_numbers(present, column.text_decimals, column.type == "integer")
    else:
        cells = pa.array(present.round() if pa.types.is_integer(arrow_type) else present)
    cells = pc.if_else(is_missing, pa.scalar(column.missing_text if is_text else None, cells.type), cells)
    if pa.types.is_dictionary(arrow_type):
        return cells.cast(arrow_type.value_type).dictionary_encode()
    return cells.cast(arrow_type, safe=False)


def write_parquet(tables: Iterator[Any], path: Path) -> None:
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
