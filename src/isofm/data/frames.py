"""Data frames to Arrow tables and back."""

import importlib
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa

from isofm.data.columns import FrameLibrary
from isofm.data.dataset import Dataset
from isofm.data.table_output import iter_arrow_tables
from isofm.utils.errors import IsofmError


def get_frame_library(frame: Any) -> FrameLibrary:
    """The library in which to return results for `frame`."""
    if isinstance(frame, pd.DataFrame):
        return "pandas"
    return "polars" if type(frame).__module__.startswith("polars.") else "pyarrow"


def convert_from_frame(frame: Any) -> Any:
    """An Arrow-compatible data frame as an Arrow table. A pandas column of mixed types becomes text."""
    try:
        if isinstance(frame, pd.DataFrame) and frame.columns.is_unique:
            objects = frame.columns[frame.dtypes == "object"]
            mixed = [name for name in objects if pd.api.types.infer_dtype(frame[name]).startswith("mixed")]
            frame = frame.astype(
                dict.fromkeys([name for name in mixed if not _is_nested(frame[name])], "string")
            )
        return pa.table(frame)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise IsofmError(f"Cannot read the data frame as a table: {error}") from error


def convert_to_frame(table: Any, library: FrameLibrary, *, keeps_index: bool = False) -> Any:
    """An Arrow table as a data frame. Without `keeps_index`, pandas' index is 0 to N - 1."""
    if library == "polars":
        return importlib.import_module("polars").from_arrow(table)
    if library == "pyarrow":
        return table
    frame = table.to_pandas()
    return frame if keeps_index or any(frame.index.names) else frame.reset_index(drop=True)


def concatenate_to_frame(batches: Iterable[Dataset], library: FrameLibrary | None = None) -> Any:
    """A table's batches as one data frame, by default of pandas, with the source's header and dtypes."""
    return convert_to_frame(pa.concat_tables(iter_arrow_tables(batches)), library or "pandas")


def _is_nested(column: Any) -> bool:
    return bool(column.dropna().map(pd.api.types.is_list_like).all())
