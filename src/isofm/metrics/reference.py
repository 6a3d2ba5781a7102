"""Reading the reference set: real examples, or the feature statistics in a mu/sigma file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isofm.data import Dataset, Schema, read
from isofm.data.reading import get_layout, match_channels
from isofm.metrics.features import FID_FEATURES, FeatureExtractor
from isofm.utils.errors import IsofmError, format_names, format_parameter, log
from isofm.utils.files import expand_path


def get_reference_split(features: str | FeatureExtractor | None) -> str:
    """The split to score against: "train" for standard FID, as in published results, and else "test"."""
    return "train" if features == FID_FEATURES else "test"


def format_resolution(schema: Schema) -> str | None:
    """The resolution of images as "HxW"; None for other data."""
    return "{}x{}".format(*schema.image_shape[:2]) if schema.is_spatial else None


def read_reference(source: Any, schema: Schema, split: str, **reader_options: Any) -> Dataset:
    """Read real examples, and check that they are comparable with samples of `schema`.

    Args:
        source: Anything that `isofm.data.read` accepts.
        schema: The layout of the samples. It sets the resolution, and the default label column.
        split: "train" or "test", for data that has both.
        reader_options: Other keywords of `isofm.data.read`.

    Returns:
        At least two examples, (N, *schema.shape).
    """
    options: dict[str, Any] = {
        "label_column": schema.label_column,
        "layout": get_layout(schema),
    } | reader_options
    options["resolution"] = format_resolution(schema)
    if schema.columns or schema.recording:
        options |= {"like": schema, "condition_columns": schema.condition_columns}
    data = match_channels(read(source, split=split, **options), schema)
    expected_columns, columns = schema.numeric_columns, data.schema.numeric_columns
    if expected_columns and columns and expected_columns != columns:
        raise IsofmError(
            f"The samples have the columns {format_names(expected_columns)}, but the data has "
            f"{format_names(columns)}.\n"
            f"Put them in the same order, and exclude others with {format_parameter('skip_columns')}."
        )
    if (data.schema.shape, data.schema.is_image) != (schema.shape, schema.is_image):
        raise IsofmError(
            f"The samples are {schema.kind} examples of shape {schema.shape}, but the data holds "
            f"{data.schema.kind} examples of shape {data.schema.shape}.\n"
            "Score against data of the same kind and shape."
        )
    if len(data) < 2:
        raise IsofmError(f"A score needs at least 2 real examples, got {len(data)}.")
    return data


def read_statistics(source: object) -> tuple[Tensor, Tensor] | None:
    """`mu` (D,) and `sigma` (D, D) from an .npz as other FID tools write it; None for any other source."""
    if not isinstance(source, str | Path) or Path(source).suffix.lower() != ".npz":
        return None
    if not zipfile.is_zipfile(expand_path(source)):
        return None
    with np.load(expand_path(source)) as file:
        if not {"mu", "sigma"} <= set(file):
            return None
        if unused := [name for name in file if name not in ("mu", "sigma")]:
            log.warning(
                "Scoring against the stored mu and sigma of %s, not its %s, so there is only a Fréchet "
                "distance. To use the examples, save them without mu and sigma.",
                source,
                format_names(unused),
            )
        try:
            mu, sigma = (torch.from_numpy(file[name].astype(np.float64)) for name in ("mu", "sigma"))
        except (ValueError, zipfile.BadZipFile) as error:
            raise IsofmError(f"mu and sigma in {source} must be numeric arrays ({error}).") from error
    if mu.ndim != 1 or sigma.shape != (len(mu), len(mu)) or not (mu.sum() + sigma.sum()).isfinite():
        raise IsofmError(
            f"{source} must hold a finite mu (D,) and sigma (D, D), "
            f"got {tuple(mu.shape)} and {tuple(sigma.shape)}."
        )
    return mu, sigma
