"""Chunked iteration, temporary files and the cache directory, for arrays larger than memory."""

import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pooch
from numpy.typing import NDArray

from isofm.utils.files import translate_write_errors

Array = NDArray[Any]

CHUNK_VALUES = 1 << 20


def iter_chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Yield (start index, rows) in chunks of about CHUNK_VALUES values."""
    chunk_size = max(1, CHUNK_VALUES // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), chunk_size):
        yield start, array[start : start + chunk_size]
        release_pages(array)


def release_pages(array: Array) -> None:
    """Remove a read-only memory map's pages from the process's resident set. The page cache keeps them."""
    if isinstance(array, np.memmap) and array.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        base: Any = array
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap):
            base.madvise(mmap.MADV_DONTNEED)


def map_chunks(function: Callable[[Array], Array], array: Array) -> Array:
    """Apply a row-wise `function`. The result is on disk if `array` is."""
    if isinstance(array, np.memmap):
        return concatenate_on_disk(function(chunk) for _, chunk in iter_chunks(array))
    return function(array)


def select_rows(array: Array, mask: Array) -> Array:
    """`array[mask]`, which is on disk if `array` is, and is `array` itself if every row is selected."""
    if mask.all():
        return array
    if isinstance(array, np.memmap):
        return concatenate_on_disk(
            rows[mask[start : start + len(rows)]] for start, rows in iter_chunks(array)
        )
    selected: Array = array[mask]
    return selected


def get_cache_directory(name: str) -> Path:
    """Create and return the directory `name` under $ISOFM_CACHE, or else under the user cache directory."""
    directory = Path(pooch.utils.cache_location(pooch.os_cache("isofm"), env="ISOFM_CACHE")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def open_temporary_file() -> IO[bytes]:
    """A file that exists while it is open or memory-mapped. It avoids /tmp, which is often a tmpfs."""
    return tempfile.TemporaryFile(dir=get_cache_directory("scratch"))


def concatenate_on_disk(batches: Iterable[Array]) -> Array:
    """Concatenate `batches` of one dtype and row shape in a temporary file, and memory-map it."""
    with translate_write_errors(get_cache_directory("scratch")), open_temporary_file() as file:
        count, last = 0, np.empty(0)
        for last in batches:
            file.write(last.tobytes())
            count += len(last)
        file.flush()
        shape = (count, *last.shape[1:])
        return np.memmap(file, last.dtype, "r", shape=shape) if file.tell() else np.empty(shape)
