"""Image preprocessing (orientation, color conversion, resizing, center cropping) and image grids."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from isofm.data import limits
from isofm.data.options import Size
from isofm.data.schema import check_shape
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_parameter

DEFAULT_SIDE = 64


def parse_resolution(resolution: str | int) -> Size:
    """Parse N or "HxW" into (height, width)."""
    match = re.fullmatch(r"([1-9][0-9]*)(?:x([1-9][0-9]*))?", str(resolution).lower())
    if match is None:
        raise IsofmError(
            f"{format_parameter('resolution')} must be N or HxW, such as 64 or 48x64, but got {resolution!r}."
        )
    size = int(match[1]), int(match[2] or match[1])
    check_shape("image", size)
    return size


def get_default_size(sizes: Counter[Size]) -> Size:
    """The size that most images share, or else a square; reduced if a side is above DEFAULT_SIDE."""
    (height, width), count = sizes.most_common(1)[0]
    if 2 * count <= sizes.total():
        height = width = statistics.median_low(min(size) for size in sizes.elements())
    scale = DEFAULT_SIDE / max(height, width)
    if scale >= 1:
        return height, width
    # Networks downsample by 2 up to three times, so both sides are multiples of 8.
    return 8 * max(1, round(height * scale / 8)), 8 * max(1, round(width * scale / 8))


def get_condition_size(pairs: Sequence[tuple[Size, Size]], example_size: Size) -> Size:
    """The size at which a center crop of each condition image covers the same region as its example's.

    `pairs` are the source sizes of examples and of their conditions. The result is the conditions' own
    size after that crop (the median, if they differ), reduced if it is larger than `example_size`.
    """
    example_sizes, condition_sizes = np.array(pairs, float).swapaxes(0, 1)
    coverage = example_size / example_sizes
    crops = condition_sizes * coverage / coverage.max(1, keepdims=True)
    crop = crops[np.argsort(crops.prod(1))[(len(crops) - 1) // 2]]
    deviations = np.abs(np.log(crops[:, 0] / crops[:, 1] * crop[1] / crop[0]))
    if (misaligned := deviations > 0.02 + 1 / crops.min(1) + 1 / crop.min()).any():
        (height, width), (condition_height, condition_width) = pairs[misaligned.argmax()]
        raise IsofmError(
            f"A {height}x{width} example has a {condition_height}x{condition_width} condition image, so the "
            "pairs cannot be aligned. Give each condition image the aspect ratio of its example."
        )
    height, width = np.rint(crop / max(1, (crop / example_size).min())).clip(1).astype(int).tolist()
    return height, width


def get_oriented_size(image: Image.Image) -> Size:
    """The size after EXIF rotation."""
    limits.check_limit(limits.FILE_PIXELS, image.width * image.height, "pixels", "Downscale it first.")
    # PNG's own getexif would decode the whole file, to look for a tag after the pixels.
    is_transposed = read_orientation_tag(lambda: Image.Image.getexif(image)) in (5, 6, 7, 8)
    is_transposed &= image.format != "TIFF"  # Pillow already reports a TIFF's rotated size
    return (image.width, image.height) if is_transposed else (image.height, image.width)


def get_orientation(image: Image.Image) -> int:
    """The EXIF orientation that remains to be applied. Pillow rotates a TIFF as it decodes it."""
    image.load()
    return read_orientation_tag(image.getexif)


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Transpose a copy without the other EXIF tags, since Pillow rewrites them and fails on a bad one."""
    if orientation == 1:
        return image
    image = image.copy()
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def is_grayscale(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and image.mode != "P"


def resize_and_crop_field(values: Array, size: Size) -> Array:
    """`resize_and_crop` for (H, W, C) `values` of any dtype. Each channel stays within its range."""
    if values.shape[:2] == size:
        return values
    channels = []
    for channel in np.moveaxis(values, 2, 0).astype(np.float64):
        low, high = channel.min(), channel.max()
        image = Image.fromarray((channel - low).astype(np.float32))  # an offset would cost precision
        resized = np.asarray(ImageOps.fit(image, size[::-1], Image.Resampling.LANCZOS), np.float64)
        channels.append((resized + low).clip(low, high))
    stacked = np.stack(channels, axis=2)
    return (stacked if values.dtype.kind == "f" else np.rint(stacked)).astype(values.dtype)


def resize_and_crop(image: Image.Image, size: Size, channels: int) -> Array:
    """Apply the EXIF orientation, resize to cover `size` and center-crop. Returns (H, W, channels) uint8."""
    # JPEG decodes far faster at 1/2, 1/4 or 1/8 scale. At 4 times `size` the error is negligible.
    image.draft(None, (4 * max(size),) * 2)
    image = _convert_to_8_bit(apply_orientation(image, get_orientation(image)))
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
    return np.asarray(ImageOps.fit(image, size[::-1], Image.Resampling.LANCZOS)).reshape(*size, channels)


def to_pil_image(image: Array) -> Image.Image:
    """Convert an (H, W, C) uint8 or (H, W, 1) uint16 array."""
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def make_grid(images: Array, columns: int | None = None) -> Image.Image:
    """Tile (N, H, W, C) PNG `images` in row-major order, approximately square unless `columns` is given."""
    count, height, width, channels = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height, width, channels), np.iinfo(images.dtype).max, images.dtype)
    cells[:count] = images
    grid = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return to_pil_image(grid.reshape(rows * height, columns * width, channels))


def read_orientation_tag(read_exif: Callable[[], Image.Exif]) -> int:
    try:
        orientation = read_exif().get(ExifTags.Base.Orientation)
    except Exception:  # corrupt EXIF data raises many exception types, and leaves the pixels intact
        return 1
    return orientation if isinstance(orientation, int) else 1


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale 16-bit and floating-point grayscale images, which Pillow's `convert` would clip."""
    if not image.mode.startswith(("I", "F")):
        return image
    max_value = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32)
    if not (values.min() >= 0 and values.max() <= max_value):
        raise ValueError(f"its values are outside 0 to {max_value}")
    return Image.fromarray(np.rint(values * (255 / max_value)).astype(np.uint8))
