"""One entry point for every kind of data."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from isofm.data import format_1, toys
from isofm.data.annotations import skip_unlabeled_rows
from isofm.data.arrays import (
    CONDITION_IMAGE_PREFIX,
    create_dataset,
    describe_images,
    infer_array_key,
    to_numpy,
)
from isofm.data.dataset import Dataset
from isofm.data.decoding import resize_condition_images, resize_images
from isofm.data.directories import (
    read_image_directory,
)
from isofm.data.images import get_condition_size, parse_resolution
from isofm.data.items import find_example_keys, read_items
from isofm.data.listing import is_parquet_file, iter_visible_files
from isofm.data.npz import read_npy, read_npz
from isofm.data.options import ImageOptions, Layout, Size
from isofm.data.published import PUBLISHED_DATASETS, read_published_directory
from isofm.data.recording_directories import read_recording_directory
from isofm.data.recordings import WindowOptions, create_chunk_dataset, is_recording
from isofm.data.schema import Schema
from isofm.data.selection import Selection, parse_column_types
from isofm.data.sidecars import has_parquet_examples
from isofm.data.splits import choose_split, get_split, select_shards
from isofm.data.tiff import read_tiff_stack
from isofm.utils.errors import IsofmError, format_names, format_parameter, import_optional, log, suggest_name
from isofm.utils.files import expand_path

DATASET_NAMES = (*PUBLISHED_DATASETS, *toys.TOYS)


def read(
    source: Any,
    *,
    resolution: str | int | None = None,
    layout: Layout = "auto",
    condition_images: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    label_column: str | None = None,
    unconditional: bool = False,
    skip_columns: Sequence[str] = (),
    skip_incomplete: bool = False,
    n_obs_steps: int | None = None,
    horizon: int | None = None,
    n_action_steps: int | None = None,
    condition_columns: Sequence[str] = (),
    column_types: Sequence[str] | Mapping[str, str] = (),
    like: Schema | None = None,
    split: str = "train",
) -> Dataset:
    """Read and validate a dataset.

    Args:
        source: A built-in dataset's name; the path of an image directory or of an .npz, .npy, .csv, .tsv,
            .parquet or .tif file; an (N, ...) array or tensor; a dict with the keys of an .npz (`images`
            or `data`, and optionally `labels`, `classes`, `captions`, `condition`, `condition_images`);
            a data frame; a torch Dataset; or a `Dataset`, to which only `resolution` and `unconditional`
            apply.
        resolution: N or "HxW" for images. By default they keep their size, up to 64 pixels per side.
        layout: What an array's example is: "image" (H x W, with channels first or last),
            "segmentation" (a map of category IDs), "sequence" (T x C) or any other "array". By default its
            shape and values decide.
        condition_images: Directories of images that pair with the examples by file name, or the image
            columns of a Parquet file that are conditions.
        label_column: The column of a table or of image metadata that contains the class labels.
        unconditional: Drop labels, captions and all other conditions.
        skip_columns: Columns of a table to skip.
        skip_incomplete: Skip the rows of a table that have an empty cell, and examples that lack a
            label or a condition image.
        n_obs_steps, horizon, n_action_steps: For a recording, the timesteps that a policy observes, predicts
            and executes.
        condition_columns: The numeric columns of a table that form the condition vector.
        column_types: Types that replace the inferred ones, by name or as "NAME=TYPE": "continuous",
            "integer", "category", "boolean", "datetime", or a date format such as "%d/%m/%Y".
        like: The schema of a table, whose columns, types and category indices to use, or of a recording.
        split: "train" or "test", for data that has splits. Without a test split, "test" reads the
            validation split.

    Returns:
        A `Dataset` of N examples. `examples` is (N, H, W, C) uint8 for images, (N, generated columns)
        float64 for a table (see `Column`), and otherwise (N, ...) in the source's dtype and units.

    Raises:
        IsofmError: If `source` is missing, malformed or above a size limit, or an option is invalid.

    >>> read("digits").examples.shape
    (4000, 16, 16, 1)
    """
    if split not in ("train", "test"):
        raise IsofmError(f"{format_parameter('split')} must be 'train' or 'test', but got {split!r}.")
    if layout not in get_args(Layout):
        raise IsofmError(
            f"{format_parameter('layout')} must be 'auto', 'image', 'segmentation', 'sequence' or 'array', "
            f"but got {layout!r}."
        )
    size = None if resolution is None else parse_resolution(resolution)
    if isinstance(source, Dataset) and like and like.table and source.schema.table != like.table:
        from isofm.data.table_output import convert_to_arrow

        source = convert_to_arrow(source, for_csv=True) if source.schema.columns else source
    if isinstance(source, Dataset):
        return _apply_read_options(source, size, unconditional)
    skipped = (skip_columns,) if isinstance(skip_columns, str) else tuple(skip_columns)
    selection = Selection(
        label_column,
        unconditional,
        skipped,
        skip_incomplete,
        (condition_columns,) if isinstance(condition_columns, str) else tuple(condition_columns),
        parse_column_types(column_types),
        like,
        is_numeric=layout in ("array", "format-1") or bool(like and like.integer_columns),
        may_lack_labels=split == "test",
        is_format_1=layout == "format-1",
    )
    if isinstance(condition_images, str | os.PathLike):
        condition_images = [condition_images]
    if not all(isinstance(path, str | os.PathLike) for path in condition_images):
        raise IsofmError(
            f"{format_parameter('condition_images')} takes directories. For arrays, pass the data as a dict "
            "with the key `condition_images`."
        )
    options = ImageOptions(size, layout, tuple(condition_images))

    arrays = dict(_read_arrays(_unwrap_hub_dataset(source, split), options, selection, split))
    windows = WindowOptions(n_obs_steps, horizon, n_action_steps)
    if is_recording(arrays):
        return create_chunk_dataset(arrays, windows, options, selection, split)
    windows.check_unset()
    if (label_column or skipped) and not {"table", "decoded"} & arrays.keys():
        log.warning(
            f"{format_parameter('label_column')} and {format_parameter('skip_columns')} apply only to "
            "tables and image metadata."
        )
    if (condition_columns or column_types) and not arrays.get("table"):
        raise IsofmError(
            f"{format_parameter('condition_columns')} and {format_parameter('column_types')} need a table."
        )
    if unconditional:
        conditions = ("labels", "captions", "condition", "condition_images")
        arrays |= {
            key: None for key in arrays if key in conditions or str(key).startswith(CONDITION_IMAGE_PREFIX)
        }
    elif options.condition_images and not ("decoded" in arrays and arrays["condition_images"]):
        raise IsofmError(
            f"{format_parameter('condition_images')} pairs files by name, so the data must be an image "
            "directory. Beside arrays, store the conditions under the key `condition_images`."
        )
    if arrays.get("labels") is not None and not options.is_format_1:
        arrays = skip_unlabeled_rows(arrays, selection)
    return create_dataset(arrays, options)


def get_layout(schema: Schema) -> Layout:
    """The `layout` with which to read other data as the kind of `schema`."""
    return "segmentation" if schema.category_ids else "image" if schema.is_spatial else "array"


def match_channels(data: Dataset, schema: Schema) -> Dataset:
    """Give images the channels of `schema`, except that RGB is never reduced to grayscale."""
    if not (data.schema.is_image and schema.is_image):
        return data
    if data.schema.shape[2] == schema.shape[2] or (data.schema.shape[2], schema.shape[2]) == (3, 1):
        return data
    images = resize_images(data.examples, data.schema.image_shape[:2], schema.shape[2])
    return replace(data, examples=images, schema=data.schema.model_copy(update={"shape": images.shape[1:]}))


def get_source_name(source: Any) -> str | None:
    """Return the built-in dataset name or absolute path of `source`, or None for in-memory data."""
    if isinstance(source, str) and source in DATASET_NAMES:
        return source
    return str(expand_path(source).resolve()) if isinstance(source, str | os.PathLike) else None


def _apply_read_options(data: Dataset, size: Size | None, unconditional: bool) -> Dataset:
    """Apply `size` and `unconditional` to an existing `Dataset`."""
    if unconditional:
        data = data.without_labels()
        table = data.schema.table and data.schema.table.model_copy(update={"conditions": ()})
        schema = data.schema.model_copy(
            update={"condition_size": 0, "condition_images": (), "has_captions": False}
            | {"columns": data.schema.numeric_columns, "condition_columns": (), "table": table}
        )
        data = replace(data, condition=None, captions=None, condition_images={}, schema=schema)
    schema = data.schema
    if size is None or not schema.is_spatial or size == (source_size := schema.image_shape[:2]):
        return data
    images = schema.to_channels_last(data.examples)
    examples = schema.from_channels_last(
        resize_images(images, size, is_segmentation=bool(schema.category_ids))
    )
    conditions = {
        name: resize_condition_images(images, get_condition_size([(source_size, images.shape[1:3])], size))
        for name, images in data.condition_images.items()
    }
    schema = describe_images(schema, examples, conditions)
    return replace(data, examples=examples, condition_images=conditions, schema=schema)


def _read_arrays(source: Any, options: ImageOptions, selection: Selection, split: str) -> Mapping[str, Any]:
    if isinstance(source, str) and source in PUBLISHED_DATASETS:
        return PUBLISHED_DATASETS[source](split)
    if isinstance(source, str) and source in toys.TOYS:
        return {"data": toys.sample_toy_dataset(source, split)}
    if isinstance(source, str | os.PathLike):
        path = expand_path(source)
        if not path.exists() or source == "":
            raise IsofmError(
                f"There is no file, directory or dataset {str(source)!r}. "
                f"{suggest_name(str(source), DATASET_NAMES)}"
            )
        return (
            _read_directory(path, options, selection, split)
            if path.is_dir()
            else _read_file(path, options, selection)
        )
    if isinstance(source, Mapping):
        return source
    if hasattr(source, "columns") and hasattr(source, "__arrow_c_stream__"):
        import_optional("pyarrow", "tables")
        from isofm.data.parquet import read_data_frame

        return read_data_frame(source, selection)
    if isinstance(source, np.ndarray | torch.Tensor | list | tuple) or hasattr(source, "__array__"):
        array = to_numpy(source)
        return {infer_array_key(array): array}
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if indexable or isinstance(source, torch.utils.data.IterableDataset):
        return read_items(source, options, selection)
    raise IsofmError(
        f"Cannot read the type {type(source).__name__}. Pass a name, a path, an array or a torch Dataset."
    )


def _read_file(path: Path, options: ImageOptions, selection: Selection) -> Mapping[str, Any]:
    match path.suffix.lower():
        case ".npz":
            return read_npz(path)
        case ".npy":
            return read_npy(path)
        case ".tif" | ".tiff":
            return read_tiff_stack(path)
        case ".parquet":
            return _read_parquet_files([path], options, selection)
        case ".csv" | ".tsv":
            import_optional("pyarrow", "tables")
            from isofm.data.spreadsheets import read_csv

            return read_csv(path, selection)
    raise IsofmError(
        f"Cannot read {str(path)!r}. Pass an .npz, .npy, .csv, .tsv, .parquet or .tif file, or a directory."
    )


def _read_directory(
    directory: Path, options: ImageOptions, selection: Selection, split: str
) -> Mapping[str, Any]:
    if recording := read_recording_directory(directory, selection.skip_columns):
        return recording
    if published := read_published_directory(directory, split):
        return published
    if options.is_format_1:
        directory = format_1.find_training_directory(directory)
    files = list(iter_visible_files(directory))
    if not has_parquet_examples(files):
        return read_image_directory(directory, files, options, selection, split)
    shards = list(filter(is_parquet_file, files))
    if options.is_format_1:
        return _read_parquet_files(format_1.select_training_shards(shards), options, selection)
    return _read_parquet_files(select_shards(directory, shards, split), options, selection, directory)


def _read_parquet_files(
    files: list[Path], options: ImageOptions, selection: Selection, root: Path | None = None
) -> Mapping[str, Any]:
    import_optional("pyarrow", "tables")
    from isofm.data.parquet import read_parquet

    return read_parquet(files, options, selection, root)


def _unwrap_hub_dataset(source: Any, split: str) -> Any:
    """One split of a Hugging Face `DatasetDict`, and the Arrow table of a `Dataset` that is a table."""
    datasets = sys.modules.get("datasets")  # it is loaded if `source` comes from it
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        names = {get_split(str(name)): name for name in reversed(source)}
        if set(names) <= {None}:
            raise IsofmError(f"Pass one of the splits {format_names([*map(str, source)])}.")
        source = source[names[choose_split(split, names)]]
    if datasets and isinstance(source, datasets.Dataset):
        has_transform = source.format["type"] == "custom"
        if not has_transform and not find_example_keys(source):
            return source.with_format("arrow")[:]
    return source
