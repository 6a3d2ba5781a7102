"""Batched writing of samples, in formats that `read` accepts."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from isofm.data import limits
from isofm.data.dataset import Dataset
from isofm.data.directories import write_image_directory
from isofm.data.fields import is_lossless_in_png, to_png_images
from isofm.data.images import make_grid
from isofm.data.npz import write_npy, write_npz
from isofm.data.outputs import check_outside_training_data, write_output
from isofm.data.schema import Schema
from isofm.data.segmentation import create_palette
from isofm.data.tiff import write_tiff_stack
from isofm.utils.errors import IsofmError, import_optional, log
from isofm.utils.files import expand_path

DIRECTORY = ""
OUTPUT_FORMATS = (".npz", ".npy", ".csv", ".parquet", ".png", ".tif", ".tiff", DIRECTORY)


def write(
    batches: Iterable[Dataset], count: int, path: str | os.PathLike[str], overwrite: bool = False
) -> None:
    """Write batches of examples to a file or an image directory.

    Args:
        batches: Datasets with one schema, each with examples of shape (B, *schema.shape). They are
            consumed one at a time, except for a .png.
        count: The total number of rows in `batches`.
        path: The output. Its suffix selects the format: .npz or .npy for any data, .csv for tables and
            vectors, .parquet for those and for images, and for images and fields .png for one grid,
            .tif for a page each, or no suffix for a directory of PNGs.
        overwrite: Replace a file that isofm did not write, or write into a directory that is not empty.

    Raises:
        IsofmError: If the format does not support the data, `path` is unusable, or `batches` do not
            contain exactly `count` rows.
    """
    path = expand_path(path)
    check_outside_training_data(path)
    output_format = path.suffix.lower()
    if output_format not in OUTPUT_FORMATS and (path.is_dir() or not output_format[1:].isalpha()):
        output_format = DIRECTORY  # such as guidance-2.5
    rows = _check_row_count(batches, count)
    first = next(rows)
    _check_output_format(output_format, first, count)
    rows = chain([first], rows)
    if output_format == DIRECTORY:
        write_image_directory(rows, count, path, overwrite)
        return
    with write_output(path, overwrite) as temporary_path:
        if output_format == ".npz":
            write_npz(rows, count, temporary_path)
        elif output_format == ".npy":
            write_npy(rows, count, temporary_path)
        elif output_format == ".png":
            images = to_png_images(np.concatenate([batch.examples for batch in rows]), first.schema)
            grid = make_grid(images)
            if first.schema.category_ids:
                grid.putpalette(create_palette().tobytes())
            grid.save(temporary_path, "PNG")
        elif output_format in (".tif", ".tiff"):
            write_tiff_stack(rows, first.schema, count, temporary_path)
        else:
            _write_columns(rows, first.schema, output_format, temporary_path)


def _write_columns(batches: Iterable[Dataset], schema: Schema, output_format: str, path: Path) -> None:
    import_optional("pyarrow", "tables")
    from isofm.data.hub import iter_image_tables
    from isofm.data.spreadsheets import write_csv
    from isofm.data.table_output import iter_arrow_tables, write_parquet

    is_csv = output_format == ".csv"
    tables = iter_image_tables(batches) if schema.is_spatial else iter_arrow_tables(batches, for_csv=is_csv)
    (write_csv if is_csv else write_parquet)(tables, path)


def _check_output_format(output_format: str, batch: Dataset, count: int) -> None:
    schema = batch.schema
    supported = [".npz", ".npy"]
    if schema.is_spatial:
        supported += [".parquet"] * is_lossless_in_png(schema) + [".png", ".tif", ".tiff", DIRECTORY]
    elif len(schema.shape) == 1:
        supported += [".csv", ".parquet"]
    if schema.table and not schema.table.is_numeric:  # an array would hold category indices
        supported = [".csv", ".parquet"]
    if output_format not in supported:
        raise IsofmError(
            f"Cannot write {schema.kind} data of shape {schema.shape} as {output_format or 'a directory'}. "
            f"Choose from {', '.join(name or 'a directory' for name in supported)}."
        )
    if output_format == ".png":
        pixels = count * math.prod(schema.image_shape[:2])
        limits.check_limit(limits.GRID_PIXELS, pixels, "pixels in one grid", "Write a directory or an .npz.")
    else:
        _warn_about_omissions(output_format, batch)
    if output_format in (".png", DIRECTORY) and not is_lossless_in_png(schema):
        log.info("PNGs display the training data's range in 8 bits. A .tif or an .npz keeps the values.")


def _warn_about_omissions(output_format: str, batch: Dataset) -> None:
    has_annotations = batch.schema.is_spatial and output_format in (".parquet", DIRECTORY)
    has_annotations |= bool(batch.schema.condition_columns) and output_format in (".csv", ".parquet")
    is_omitted = {
        "labels": batch.labels is not None and output_format in (".npy", ".tif", ".tiff"),
        "captions": batch.captions is not None and not has_annotations,
        "conditions": batch.condition is not None and not has_annotations,
        "condition images": bool(batch.condition_images),
    }
    if output_format != ".npz" and any(is_omitted.values()):
        names = " and ".join(name for name, omitted in is_omitted.items() if omitted)
        log.warning(f"This format omits the samples' {names}; an .npz stores them.")


def _check_row_count(batches: Iterable[Dataset], count: int) -> Iterator[Dataset]:
    """Yield the non-empty batches, and fail unless they total `count` rows, which headers already state."""
    written_count = 0
    for batch in filter(len, batches):
        written_count += len(batch)
        yield batch
    if written_count != count or written_count == 0:
        raise IsofmError(f"Expected {count:,} rows to write, and at least one, but got {written_count:,}.")
