"""Arrays that are expensive to compute, kept on disk by content."""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from isofm.data.storage import Array, get_cache_directory
from isofm.utils.files import write_atomically


def get_cached_array(
    name: str, key: Iterable[bytes], shape: tuple[int, ...], compute: Callable[[], Iterable[Array]]
) -> Array:
    """A memory-mapped float32 array. On a cache miss, `compute` yields its rows in batches."""
    digest = hashlib.sha256(ascii(shape).encode())
    for part in key:
        digest.update(part)
    path = get_cache_directory(name) / f"{digest.hexdigest()[:32]}.npy"
    if not path.exists():
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            for batch in compute():
                file.write(batch.astype("<f4").tobytes())
    array: Array = np.load(path, mmap_mode="r")
    return array
