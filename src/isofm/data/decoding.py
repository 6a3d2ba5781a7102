"""Multithreaded decoding of images into one memory-mapped array."""

import hashlib
import io
import json
import os
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from PIL import Image, UnidentifiedImageError

from isofm.data.images import (
    DEFAULT_SIDE,
    get_default_size,
    get_oriented_size,
    is_grayscale,
    resize_and_crop,
    resize_and_crop_field,
    to_pil_image,
)
from isofm.data.options import ImageOptions, Size
from isofm.data.pixel_formats import (
    Header,
    MixedUnitsError,
    OpenImage,
    PixelFormat,
    choose_pixel_format,
    describe_mixed_formats,
    read_category_ids,
    read_header,
)
from isofm.data.segmentation import are_segmentation_maps, is_segmentation_array, resize_and_crop_map
from isofm.data.storage import (
    Array,
    concatenate_on_disk,
    get_cache_directory,
    iter_chunks,
    open_temporary_file,
)
from isofm.data.tiff import SIGNATURES, read_tiff_page
from isofm.utils.errors import IsofmError, format_parameter, log
from isofm.utils.files import write_atomically

ImageInput = Path | bytes | Image.Image
ImageSource = Callable[[], Iterable[ImageInput]]  # called twice: for the sizes, and then for the pixels
Failures = dict[int, str]  # image index -> error message
SizeChooser = Callable[[dict[int, Size]], Size]  # image index -> source size, to the target size

# Pillow supports more formats, but some (EPS) run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUGGESTED_VAE = "stabilityai/sd-vae-ft-mse"
CACHE_VERSION = 4  # increment when `resize_and_crop` changes, to invalidate cached pixels
THREAD_COUNT = min(16, os.cpu_count() or 1)


@dataclass(frozen=True)
class DecodedImages:
    """Indices count every image of the source, including the unreadable ones."""

    pixels: Array
    """The readable images, (N, H, W, C): uint8, or a wider dtype if all of the files have one."""
    failures: Failures
    source_sizes: dict[int, Size]
    is_segmentation: bool

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def is_readable(self) -> Array:
        return ~np.isin(np.arange(len(self.pixels) + len(self.failures)), list(self.failures))


def decode_images(source: ImageSource, options: ImageOptions, channels: int | None = None) -> DecodedImages:
    """Decode, resize and crop into a temporary file. By default the images determine `channels`."""
    with open_temporary_file() as file:
        return _open_decoded(file, _decode_into(file, source, options, channels, None), options)


def decode_images_cached(
    source: ImageSource,
    options: ImageOptions,
    origin: Path,
    files: Sequence[Path],
    variant: object = None,
    choose_size: SizeChooser | None = None,
) -> DecodedImages:
    """`decode_images`, cached by `origin`, `options` and `variant` until one of `files` changes.

    `choose_size` replaces `options.size`, and may depend only on what the cache does.
    """
    file_stats = ((file, file.exists() and file.stat()) for file in files)
    signature = _compute_digest(
        (file.parts[len(origin.parts) :], stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        for file, stat in file_stats
    )
    key = [origin.resolve(), options.size, options.layout, variant, CACHE_VERSION]
    entry = get_cache_directory("decoded") / _compute_digest(key)
    pixels_path, index_path = entry.with_suffix(".pixels"), entry.with_suffix(".json")
    with FileLock(entry.with_suffix(".lock")):  # under torchrun, one process decodes and the rest wait
        if not (
            pixels_path.exists()
            and index_path.exists()
            and json.loads(index_path.read_bytes())["stamp"] == signature
        ):
            index_path.unlink(missing_ok=True)
            with write_atomically(pixels_path) as temporary_path, temporary_path.open("wb") as file:
                index = _decode_into(file, source, options, None, choose_size)
            with write_atomically(index_path) as temporary_path:
                temporary_path.write_text(json.dumps({"stamp": signature, **index}))
        return _open_decoded(pixels_path, json.loads(index_path.read_bytes()), options)


def resize_images(
    images: Array, size: Size | None, channels: int | None = None, *, is_segmentation: bool = False
) -> Array:
    """Resize and crop (N, H, W, C) `images` as files are. Returns `images` itself if nothing changes.

    Only uint8 grayscale, RGB and RGBA images are converted to `channels`.
    """
    source_size, source_channels = images.shape[1:3], images.shape[3]
    channels = channels or source_channels
    is_convertible = images.dtype == np.uint8 and {source_channels, channels} <= {1, 3, 4}
    is_convertible &= (source_channels, channels) != (4, 4)  # the fourth channel may be other than alpha
    target_size = size or get_default_size(Counter([source_size]))
    if source_size == target_size and (channels == source_channels or not is_convertible):
        return images
    rows = (image for _, chunk in iter_chunks(images) for image in chunk)
    if size is None:
        _log_default_size([source_size], target_size)
    if is_segmentation:
        return concatenate_on_disk(resize_and_crop_map(image, target_size)[None] for image in rows)
    if not is_convertible:
        return concatenate_on_disk(resize_and_crop_field(image, target_size)[None] for image in rows)
    return concatenate_on_disk(
        resize_and_crop(to_pil_image(image), target_size, channels)[None] for image in rows
    )


def resize_condition_images(images: Array, size: Size, channels: int | None = None) -> Array:
    """`resize_images`, by nearest neighbor for segmentation maps."""
    is_segmentation = images.shape[1:3] != size and channels in (None, 1) and is_segmentation_array(images)
    return resize_images(images, size, channels, is_segmentation=is_segmentation)


def log_failures(failures: Failures, get_name: Callable[[int], str]) -> None:
    if failures:
        lines = [f"  {get_name(index)!r}: {reason}" for index, reason in sorted(failures.items())]
        log.warning("\n".join([f"Skipping {len(failures):,} unreadable image(s):", *lines]))


def _decode_into(
    file: IO[bytes],
    source: ImageSource,
    options: ImageOptions,
    channels: int | None,
    choose_size: SizeChooser | None,
) -> dict[str, Any]:
    """Write the pixels to `file`, and return the JSON index that `_open_decoded` needs."""
    failures: Failures = {}
    headers = dict(
        _map_images(_read_format_1_header if options.is_format_1 else read_header, source(), failures)
    )
    _check_any_readable(len(headers), failures)
    sizes = {index: header.size for index, header in headers.items()}
    size = choose_size(sizes) if choose_size else options.size or get_default_size(Counter(sizes.values()))
    pixel_format = choose_pixel_format(headers.values())
    if options.layout == "segmentation" or (
        options.layout == "auto"
        and channels in (None, 1)
        and are_segmentation_maps(_iter_ids(source(), failures))
    ):
        pixel_format = PixelFormat(1, pixel_format.dtype, is_segmentation=True)
    elif channels is not None and pixel_format.dtype == "uint8":
        pixel_format = PixelFormat(channels)

    def convert_image(image: OpenImage) -> Array:
        if options.is_format_1 and isinstance(image, Image.Image):
            return resize_and_crop(image, size, pixel_format.channels)
        return pixel_format.convert_image(image, size)

    count = 0
    for _, pixels in _map_images(convert_image, source(), failures):
        file.write(pixels.tobytes())
        count += 1
    _check_any_readable(count, failures)
    file.flush()
    return {
        "shape": (count, *size, pixel_format.channels),
        "dtype": pixel_format.dtype,
        "is_segmentation": pixel_format.is_segmentation,
        "message": describe_mixed_formats(headers.values(), pixel_format),
        "failures": [*failures.items()],
        "sizes": [(index, *size) for index, size in sizes.items() if index not in failures],
    }


def _read_format_1_header(image: OpenImage) -> Header:
    """Format 1 converted every image to 8-bit grayscale or RGB."""
    if not isinstance(image, Image.Image):
        raise UnidentifiedImageError
    return Header(get_oriented_size(image), 1 if is_grayscale(image) else 3, "uint8")


def _iter_ids(source: Iterable[ImageInput], failures: Failures) -> Iterator[Array]:
    """Decode lazily, since the first photograph ends the search for segmentation maps."""

    def read_ids(image: OpenImage) -> Array:
        if isinstance(image, Image.Image) and image.format == "JPEG":
            return np.zeros((1, 1, 3))  # lossy compression cannot store IDs
        return read_category_ids(image, use_palette_indices=False)

    return (ids[None] for _, ids in _map_images(read_ids, source, failures, batch_size=1))


def _check_any_readable(count: int, failures: Failures) -> None:
    if count == 0:
        reason = next(iter(failures.values()), "the source is empty")
        raise IsofmError(f"None of the {len(failures):,} image(s) can be read: {reason}")


def _open_decoded(file: Path | IO[bytes], index: dict[str, Any], options: ImageOptions) -> DecodedImages:
    decoded = DecodedImages(
        np.memmap(file, index["dtype"], "r", shape=tuple(index["shape"])),
        dict(index["failures"]),
        {row: (height, width) for row, height, width in index["sizes"]},
        index["is_segmentation"],
    )
    if index["message"]:
        log.info(index["message"])
    if options.size is None:
        _log_default_size(decoded.source_sizes.values(), decoded.size)
    return decoded


def _log_default_size(source_sizes: Collection[Size], size: Size) -> None:
    message = (
        f"Resizing and cropping to {size[0]}x{size[1]}; {format_parameter('resolution')} sets another size."
    )
    if statistics.median_low(map(max, source_sizes)) > 2 * DEFAULT_SIDE:
        log.info(
            f"{message} To keep more detail, train on latents: {format_parameter('vae', SUGGESTED_VAE)} "
            f"with {format_parameter('resolution', 256)}."
        )
    elif set(source_sizes) != {size}:
        log.info(message)


def _map_images[T](
    function: Callable[[OpenImage], T],
    source: Iterable[ImageInput],
    failures: Failures,
    batch_size: int = 16 * THREAD_COUNT,
) -> Iterator[tuple[int, T]]:
    """Apply `function` in order to each image that is not in `failures`, and record new failures there."""

    def process_item(item: tuple[int, ImageInput]) -> list[tuple[int, T]]:
        index, encoded = item
        try:
            with _open_image(encoded) as image:
                return [(index, function(image))]
        except (MemoryError, MixedUnitsError):
            raise
        except UnidentifiedImageError:
            failures[index] = f"not an image in a known format ({', '.join(FORMATS)})"
        except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file
            failures[index] = str(error)
        return []

    pending = (item for item in enumerate(source) if item[0] not in failures)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        while batch := list(islice(pending, batch_size)):  # `map` alone would load the entire source
            for results in pool.map(process_item, batch):
                yield from results


@contextmanager
def _open_image(encoded: ImageInput) -> Iterator[OpenImage]:
    if isinstance(encoded, Image.Image):
        yield encoded
        return
    Image.init()
    # Given a path and not a file, Pillow memory-maps raw TIFFs and corrupts the rotated ones.
    with io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded.open("rb") as file:
        try:
            image: OpenImage = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            file.seek(0)
            if file.read(4) not in SIGNATURES:
                raise
            file.seek(0)
            image = read_tiff_page(file)
        yield image


def _compute_digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:32]
