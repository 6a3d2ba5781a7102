"""Image files of more than 8 bits, at full precision. Pillow decodes only the grayscale ones."""

import io
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from isofm.data.images import apply_orientation, get_orientation, read_orientation_tag
from isofm.data.storage import Array
from isofm.data.tiff import read_tiff_page
from isofm.utils.errors import import_optional

MODE_DTYPES = {"I": "int32", "F": "float32"}
WHITE_IS_ZERO = 0


def get_dtype(image: Image.Image) -> str:
    """The dtype that stores the image at full precision."""
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    return "uint16" if is_16_bit or _is_16_bit_color(image) else MODE_DTYPES.get(image.mode, "uint8")


def count_field_channels(image: Image.Image) -> int:
    return 2 if _get_raw_mode(image).startswith("LA") else len(image.getbands())


def read_field(image: Image.Image) -> Array:
    """The (H, W, C) values of an image after its EXIF orientation, with black as the lowest."""
    if _is_16_bit_color(image):
        file: IO[bytes] = image.fp  # type: ignore[attr-defined]
        file.seek(0)
        contents = file.read()
        if image.format == "TIFF":
            values = read_tiff_page(io.BytesIO(contents))
        else:
            values = import_optional("imagecodecs", "scans").png_decode(contents)
        channels = np.moveaxis(values, 2, 0)[: count_field_channels(image)]
        orientation = read_orientation_tag(image.getexif)
        return np.dstack([apply_orientation(Image.fromarray(channel), orientation) for channel in channels])
    return np.atleast_3d(np.asarray(apply_orientation(correct_polarity(image), get_orientation(image))))


def correct_polarity(image: Image.Image) -> Image.Image:
    """Invert a 16-bit WhiteIsZero TIFF. Pillow inverts only those of up to 8 bits."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") and tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        return Image.fromarray(np.invert(np.asarray(image, np.uint16)))
    return image


def _is_16_bit_color(image: Image.Image) -> bool:
    return image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and ";16" in _get_raw_mode(image)


def _get_raw_mode(image: Image.Image) -> str:
    """The pixel format in the file, which Pillow states until it has decoded the image."""
    arguments = image.tile[0].args if getattr(image, "tile", None) else ""  # type: ignore[attr-defined]
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)
