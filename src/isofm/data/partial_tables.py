"""Tables that hold only some of a model's cells: rows to impute, and rows of conditions."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from isofm.data import numerals
from isofm.data.arrays import create_dataset
from isofm.data.cells import Cells
from isofm.data.columns import Column, FrameLibrary
from isofm.data.dataset import Dataset
from isofm.data.frames import convert_from_frame, convert_to_frame, get_frame_library
from isofm.data.options import ImageOptions
from isofm.data.outputs import write_output
from isofm.data.schema import Schema
from isofm.data.selection import Selection
from isofm.data.spreadsheets import open_csv, write_csv
from isofm.data.storage import Array
from isofm.data.table_output import convert_to_arrow, convert_values, write_parquet
from isofm.data.tables import DELIMITER_KEY, check_unique_names, infer_decimal_mark, read_table
from isofm.utils.errors import IsofmError, format_names, suggest_name
from isofm.utils.files import expand_path

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


class PartialTable:
    """A file or data frame whose columns are matched to those of `schema` by name."""

    def __init__(self, source: Any, schema: Schema) -> None:
        self.schema = schema
        self.library: FrameLibrary = "pandas"
        if isinstance(source, str | os.PathLike):
            self.table = _read_file(expand_path(source))
        elif hasattr(source, "__arrow_c_stream__"):
            self.table, self.library = convert_from_frame(source), get_frame_library(source)
        else:
            raise IsofmError(f"Expected a data frame or the path of a table, got {type(source).__name__}.")
        check_unique_names(self.table.column_names)

    def read_conditions(self) -> tuple[Array, list[str] | None]:
        """The (N, size) condition vectors, and the class names if the table has the label column."""
        self._require_columns(self.schema.condition_columns)
        mark, columns = infer_decimal_mark(self.table), []
        for name in self.schema.condition_columns:
            columns.append(Cells(name, self.table[name]).parse("number", mark)[1])
        if self.schema.label_column not in self.table.column_names:
            return np.column_stack(columns), None
        labels = self.table[self.schema.label_column].cast(pa.string())
        return np.column_stack(columns), pc.utf8_trim_whitespace(labels).to_pylist()

    def read_known_cells(self) -> Dataset:
        """The rows in the model's columns. The cells of an absent column are all missing."""
        schema, table = self.schema, self.table
        self._require_columns([name for name in schema.columns if name not in schema.numeric_columns])
        absent = [name for name in schema.columns if name not in table.column_names]
        if len(absent) == len(schema.columns):
            raise IsofmError(f"The table has none of the model's columns: {format_names(schema.columns)}.")
        extra = {name.strip().casefold(): name for name in table.column_names if name not in schema.columns}
        for name in absent:
            if variant := extra.get(name.strip().casefold()):  # its cells would be ignored
                raise IsofmError(f"The model's column is {name!r}, but the table has {variant!r}. Rename it.")
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
        return create_dataset(
            read_table(table.column_names, table.to_batches(), Selection(like=schema)), ImageOptions()
        )

    def to_frame(self, imputed: Dataset) -> Any:
        """The table, with its missing cells from `imputed`, in the source's library."""
        return convert_to_frame(self._fill_cells(imputed, for_csv=False), self.library, keeps_index=True)

    def write(self, imputed: Dataset, path: Path, overwrite: bool) -> None:
        """Write the table, with its missing cells from `imputed`, to a .csv or .parquet file."""
        is_csv = path.suffix.lower() == ".csv"
        if not is_csv and path.suffix.lower() != ".parquet":
            raise IsofmError(
                f"An imputed table is written as .csv or .parquet, but the path is {str(path)!r}."
            )
        with write_output(path, overwrite) as temporary_path:
            write = write_csv if is_csv else write_parquet
            write(iter([self._fill_cells(imputed, for_csv=is_csv)]), temporary_path)

    def _require_columns(self, names: Any) -> None:
        for name in names:
            if name not in self.table.column_names:
                raise IsofmError(
                    f"The model is conditioned on column {name!r}, which the table lacks. "
                    f"{suggest_name(name, self.table.column_names)}"
                )

    def _fill_cells(self, imputed: Dataset, *, for_csv: bool) -> Any:
        assert imputed.schema.table is not None
        table, generated = self.table, convert_to_arrow(imputed, for_csv=for_csv)
        is_csv = DELIMITER_KEY in (table.schema.metadata or {})
        mark = infer_decimal_mark(table)
        for column, values in zip(imputed.schema.table.columns, imputed.examples.T, strict=True):
            name = column.name
            if name not in table.column_names:
                table = table.append_column(generated.field(name), generated[name])
                continue
            index, cells = table.column_names.index(name), Cells(name, table[name])
            if (is_csv and not for_csv) or (not len(cells.distinct) and not is_csv):
                table = table.set_column(index, generated.field(name), generated[name])
            elif (cells.indices < 0).any() or is_csv:
                filled = _fill_column(column, values, table[name].combine_chunks(), cells, mark)
                table = table.set_column(index, table.field(name).with_type(filled.type), filled)
        return table


def _fill_column(
    column: Column, values: Array, source: Any, cells: Cells, mark: numerals.DecimalMark | None
) -> Any:
    """`source` with `values` in its missing cells."""
    if pa.types.is_dictionary(source.type):
        declared = source.dictionary
        declared = declared.cast(pa.large_string()) if cells.is_text else declared
        filled = convert_values(column.model_copy(update={"missing_text": None}), values, declared.type)
        dictionary = pc.unique(pa.concat_arrays([declared, filled.drop_null()]))
        indices = pc.index_in(filled, dictionary)
        indices = indices.cast(source.type.index_type) if dictionary == declared else indices
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=source.type.ordered)
    filled = convert_values(column, values, source.type)
    if cells.is_text and column.type in ("continuous", "integer"):
        own_mark = numerals.select_mark(column.name, cells.text, mark, column.type)
        source = numerals.normalize_numbers(source.cast(pa.string()), own_mark).cast(source.type)
    if cells.is_text:  # if_else has no kernel for string views
        return pc.if_else(cells.indices < 0, filled.cast(pa.string()), source.cast(pa.string()))
    return pc.if_else(cells.indices < 0, filled, source)


def _read_file(path: Path) -> Any:
    if path.suffix.lower() not in TABLE_SUFFIXES or not path.is_file():
        raise IsofmError(f"There is no .csv, .tsv or .parquet file {str(path)!r}.")
    if path.suffix.lower() == ".parquet":
        try:
            return pq.read_table(path)
        except pa.ArrowException as error:
            raise IsofmError(f"{str(path)!r} is corrupt or is not a Parquet file: {error}") from error
    with open_csv(path, None) as (_, batches):
        return pa.Table.from_batches(list(batches))
