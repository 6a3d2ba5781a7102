"""Parquet files, which contain either a table or images, and data frames."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from isofm.data.frames import convert_from_frame, get_frame_library
from isofm.data.hub import find_image_columns, read_image_rows
from isofm.data.options import ImageOptions
from isofm.data.selection import Selection
from isofm.data.shards import Shards, decode_class_columns, read_class_names
from isofm.data.tables import read_table
from isofm.utils.errors import IsofmError, log

BATCH_CELLS = 1 << 20


def read_parquet(
    files: Sequence[Path], options: ImageOptions, selection: Selection, root: Path | None = None
) -> dict[str, Any]:
    """Read one file, or several shards with the same columns. `root` is the parent of Hive partitions."""
    try:
        shards = Shards(files, root, check_classes=not options.is_format_1)
        schema = shards.schema
        if set(find_image_columns(schema)) - set(selection.skip_columns):
            return read_image_rows(shards, options, selection)
        batch_size = max(1, BATCH_CELLS // max(1, len(schema)))
        classes = {} if options.is_format_1 else shards.classes
        batches = (decode_class_columns(batch, classes) for batch in shards.iter_batches(batch_size))
        return read_table(schema.names, batches, _skip_pandas_index(schema.names, selection))
    except pa.ArrowException as error:
        raise IsofmError(f"{str(files[0])!r} is corrupt or is not a Parquet file: {error}") from error


def read_data_frame(frame: Any, selection: Selection) -> dict[str, Any]:
    """Read an Arrow-compatible data frame as a table."""
    table = convert_from_frame(frame)
    table = decode_class_columns(table, read_class_names(table.schema))
    selection = _skip_pandas_index(table.column_names, selection)
    return read_table(table.column_names, table.to_batches(), selection, get_frame_library(frame))


def _skip_pandas_index(header: Sequence[str], selection: Selection) -> Selection:
    """Skip the hidden column in which pandas stores the index of a filtered or shuffled frame."""
    index_columns = [name for name in header if re.fullmatch(r"__index_level_\d+__", name)]
    if index_columns:
        log.info("Skipping pandas' row index.")
    return replace(selection, skip_columns=(*selection.skip_columns, *index_columns))
