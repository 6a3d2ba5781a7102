"""TIFF files of any dtype and channel count, and stacks with one example on each page."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from isofm.data import limits
from isofm.data.dataset import Dataset
from isofm.data.schema import Schema
from isofm.data.storage import Array, concatenate_on_disk
from isofm.utils.errors import IsofmError, import_optional

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_tiff_page(file: IO[bytes]) -> Array:
    """The first page as (H, W, C)."""
    with import_optional("tifffile", "scans").TiffFile(file) as tiff:
        return _decode_page(tiff.pages.first)


def read_tiff_stack(path: Path) -> dict[str, Any]:
    tifffile = import_optional("tifffile", "scans")
    try:
        with tifffile.TiffFile(path) as file:
            if len(file.pages) < 2 or len({(page.shape, page.dtype) for page in file.pages}) > 1:
                raise ValueError("it needs several pages of one shape. Pass a directory of images instead.")
            return {"images": concatenate_on_disk(_decode_page(page)[None] for page in file.pages)}
    except ValueError as error:
        raise IsofmError(f"Cannot read {str(path)!r} as a stack of images: {error}") from error


def write_tiff_stack(batches: Iterable[Dataset], schema: Schema, count: int, path: Path) -> None:
    height, width, channels = schema.image_shape
    import_optional("tifffile", "scans").imwrite(
        path,
        (image for batch in batches for image in schema.to_channels_last(batch.examples)),
        shape=(count, height, width) if channels == 1 else (count, height, width, channels),
        dtype=schema.dtype,
        photometric="rgb" if schema.is_image and channels > 1 else "minisblack",
        planarconfig=None if channels == 1 else "contig",
    )


def _decode_page(page: Any) -> Array:
    limits.check_limit(
        limits.FILE_PIXELS, page.imagelength * page.imagewidth, "pixels", "Downscale it first."
    )
    values: Array = page.asarray()
    values = np.moveaxis(values, 0, 2) if page.axes == "SYX" else np.atleast_3d(values)
    if page.photometric.name == "MINISWHITE" and values.dtype.kind == "u":
        values = 2**page.bitspersample - 1 - values
    return values
