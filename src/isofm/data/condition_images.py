"""Condition images: pairing with examples, the crop that they share, and reading them for sampling."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from isofm.data.decoding import DecodedImages, decode_images, resize_condition_images
from isofm.data.fields import infer_channels_last
from isofm.data.images import get_condition_size
from isofm.data.listing import is_image_file, iter_visible_files, normalize_unicode
from isofm.data.npz import read_npy, read_npz
from isofm.data.numeric import check_finite, to_numeric_array, to_numpy, to_uint8_if_integer
from isofm.data.options import ImageOptions
from isofm.data.schema import ConditionImage
from isofm.data.sidecars import has_parquet_examples
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_names, format_parameter
from isofm.utils.files import expand_path


def read_condition_image(source: Any, expected: ConditionImage) -> Array:
    """Convert one condition of a sampling request, with the crop and resize of training.

    Args:
        source: An image file, a directory of them (in name order), an .npy, an .npz, a PIL image, a list
            of files or PIL images, or an array or tensor: one image or a batch, channels first or last.
        expected: The condition as the model was trained on it.

    Returns:
        (N, *expected.shape) in `expected.dtype`. N is 1 for a single image.
    """
    if isinstance(source, str | os.PathLike):
        source = _resolve_path(expand_path(source), expected.name)
    if isinstance(source, Image.Image):
        source = [source]
    height, width, channels = expected.shape
    is_list = isinstance(source, list | tuple) and len(source) > 0
    if is_list and isinstance(source[0], str | os.PathLike | Image.Image):
        inputs = [item if isinstance(item, Image.Image) else expand_path(item) for item in source]
        decoded = decode_images(lambda: inputs, ImageOptions((height, width)), channels=channels)
        for index, reason in decoded.failures.items():
            raise IsofmError(f"Cannot read the condition {str(inputs[index])!r}: {reason}")
        images = decoded.pixels
    else:
        images = _to_batch(to_numeric_array(to_numpy(source), expected.name), expected)
        check_finite(images, expected.name)
    images = resize_condition_images(_convert_dtype(images, expected), (height, width), channels)
    if images.shape[3] != channels:
        raise IsofmError(
            f"The condition {expected.name!r} needs {channels} channel(s), but has {images.shape[3]}."
        )
    return images


def get_condition_directories(paths: Sequence[str | os.PathLike[str]]) -> dict[str, Path]:
    """The directories by condition name, which is a directory's own name."""
    directories: dict[str, Path] = {}
    for path in (expand_path(path) for path in paths):
        name = normalize_unicode(Path(os.path.normpath(path.absolute())).name)
        if not path.is_dir():
            raise IsofmError(f"{format_parameter('condition_images')}: there is no directory {str(path)!r}.")
        if directories.setdefault(name, path) is not path:
            raise IsofmError(
                f"{format_parameter('condition_images')}: two directories are named {name!r}. "
                "A condition is named after its directory, so rename one."
            )
    return directories


def resolve_condition_paths(data: Path | None, paths: Sequence[str]) -> tuple[str, ...]:
    """`paths` as absolute directories, unless they name image columns, which `data` in Parquet has."""
    if not (paths and data and data.is_dir()) or has_parquet_examples(list(iter_visible_files(data))):
        return tuple(paths)
    # A symlink is not resolved, since its own name is the condition's.
    return tuple(os.path.normpath(expand_path(path).absolute()) for path in paths)


def pair_files(examples: Sequence[Path], directory: Path) -> list[Path | None]:
    """For each example, the image whose path in `directory` ends the example's path, ignoring suffixes."""
    candidates: dict[tuple[str, ...], list[Path]] = {}
    for file in filter(is_image_file, iter_visible_files(directory)):
        candidates.setdefault(_get_pairing_key(file.relative_to(directory)), []).append(file)
    pairs: list[Path | None] = []
    for example in examples:
        key = _get_pairing_key(example.absolute())
        matches = next((candidates[key[i:]] for i in range(len(key)) if key[i:] in candidates), [])
        matches = [file for file in matches if file.suffix == example.suffix] or matches
        if len(matches) > 1:
            raise IsofmError(f"{str(example)!r} pairs with {format_names([*map(str, matches)])}. Keep one.")
        pairs.append(matches[0] if matches else None)
    for file, count in Counter(filter(None, pairs)).most_common(1):
        if count > 1:
            names = [str(example) for example, pair in zip(examples, pairs, strict=True) if pair == file]
            raise IsofmError(
                f"{str(file)!r} pairs with several examples: {format_names(names, 3)}. "
                f"Give {str(directory)!r} the same subdirectories and names as the examples."
            )
    return pairs


def choose_paired_size(
    examples: DecodedImages, source_sizes: Mapping[int, tuple[int, int]]
) -> tuple[int, int]:
    """The size of the condition images whose `source_sizes` have the same indices as `examples`."""
    pairs = {
        (example_size, source_sizes[index])
        for index, example_size in examples.source_sizes.items()
        if index in source_sizes
    }
    if not pairs:
        raise IsofmError("No example has a readable condition image.")
    return get_condition_size(sorted(pairs), examples.size)


def _get_pairing_key(path: Path) -> tuple[str, ...]:
    return tuple(normalize_unicode(part) for part in path.with_suffix("").parts)


def _resolve_path(path: Path, name: str) -> Any:
    """The image files or the array at `path`."""
    if path.is_dir():
        if files := list(filter(is_image_file, iter_visible_files(path))):
            return files
        raise IsofmError(f"The condition directory {str(path)!r} contains no images.")
    if not path.exists():
        raise IsofmError(f"The condition {name!r}: there is no file or directory {str(path)!r}.")
    if path.suffix.lower() not in (".npy", ".npz"):
        return [path]
    arrays = read_npy(path) if path.suffix.lower() == ".npy" else read_npz(path)
    keys = [f"condition_images_{name}", "condition_images", "condition"]
    for key in keys + ([*arrays] if len(arrays) == 1 else []):
        if arrays.get(key) is not None:
            return arrays[key]
    raise IsofmError(f"{str(path)!r} has no array named {keys[0]!r}. Save the condition under that key.")


def _to_batch(array: Array, expected: ConditionImage) -> Array:
    """A view of `array` as (N, H, W, C)."""
    height, width, channels = expected.shape
    is_grayscale_batch = channels == 1 and (array.shape[1:] == (height, width) or array.shape[-1] > 4)
    if array.ndim == 2 or (array.ndim == 3 and not is_grayscale_batch):
        array = array[None]
    if array.ndim not in (3, 4):
        raise IsofmError(
            f"The condition {expected.name!r} must be one image or a batch, such as N x {height} x {width} "
            f"x {channels}, but has shape {array.shape}."
        )
    return array if array.shape[1:] == expected.shape else infer_channels_last(array)


def _convert_dtype(images: Array, expected: ConditionImage) -> Array:
    """Cast `images`, unless their dtype shows that they are in other units than the training data."""
    dtype = np.dtype(expected.dtype)
    if dtype == np.uint8:
        images = to_uint8_if_integer(images)
    elif images.dtype != np.uint8 and (dtype.kind == "f" or (images.astype(dtype) == images).all()):
        images = images.astype(dtype, copy=False)
    if images.dtype != dtype:
        raise IsofmError(
            f"The condition {expected.name!r} was {dtype} in training, but is {images.dtype} from "
            f"{images.min():g} to {images.max():g}. Convert it to the training data's dtype and units."
        )
    return images
