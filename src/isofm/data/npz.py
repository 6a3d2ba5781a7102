""".npy and .npz files: memory-mapped reading and batched writing."""

import math
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy

from isofm.data import limits
from isofm.data.arrays import CONDITION_IMAGE_PREFIX, infer_array_key, is_array_key
from isofm.data.dataset import Dataset
from isofm.data.labels import get_class_array, get_original_labels
from isofm.data.recordings import is_recording
from isofm.data.storage import Array, get_cache_directory, open_temporary_file
from isofm.utils.errors import IsofmError

MMAP_THRESHOLD_BYTES = 1 << 24  # arrays below this size are read into memory


def read_npy(path: Path) -> dict[str, Array]:
    """Return the array under its inferred key, `images` or `data`."""
    with _translate_read_errors(path), path.open("rb") as file:
        array = _read_array(file, path.stat().st_size)
    return {infer_array_key(array): array}


def read_npz(path: Path) -> dict[str, Array | None]:
    """Return the arrays by key. An unsupported key maps to None, and its array is not read."""
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if list(members) == ["arr_0"]:  # saved without a key
            array = _read_member(path, archive, members["arr_0"])
            return {infer_array_key(array): array}
        return {
            key: _read_member(path, archive, member) if is_array_key(key) or is_recording(members) else None
            for key, member in members.items()
        }


def write_npy(batches: Iterable[Dataset], count: int, path: Path) -> None:
    with path.open("wb") as file:
        for batch in batches:
            _append_rows(file, batch.examples, count)


def write_npz(batches: Iterable[Dataset], count: int, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive, ExitStack() as stack:
        # zipfile writes one member at a time, so each array is buffered in a temporary file.
        files: dict[str, IO[bytes]] = {}
        label_values = None
        captions: list[str] = []  # their dtype depends on the longest
        for batch in batches:
            schema = batch.schema
            is_pixels = schema.is_image or (
                schema.category_ids and (schema.dtype, schema.shape[2:]) == ("uint8", (1,))
            )
            arrays = {"images" if is_pixels else "data": batch.examples}
            if batch.labels is not None:
                if label_values is None:
                    label_values = get_original_labels(batch.schema)
                    with archive.open("classes.npy", "w") as member:
                        np.save(member, get_class_array(batch.schema))
                arrays["labels"] = label_values[batch.labels]
            if batch.condition is not None:
                arrays["condition"] = batch.condition
            if batch.captions is not None:
                captions.extend(batch.captions)
            arrays |= {CONDITION_IMAGE_PREFIX + name: rows for name, rows in batch.condition_images.items()}
            for key, rows in arrays.items():
                if key not in files:
                    files[key] = stack.enter_context(open_temporary_file())
                _append_rows(files[key], rows, count)
        if captions:
            with archive.open("captions.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(captions))
        for key, file in files.items():
            file.seek(0)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                shutil.copyfileobj(file, member)


def _append_rows(file: IO[bytes], rows: Array, count: int) -> None:
    """Add rows to an .npy that will have `count` of them."""
    if file.tell() == 0:
        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (count, *rows.shape[1:])}
        npy.write_array_header_1_0(file, header)
    file.write(rows.tobytes())


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as stream:
        if member.file_size < MMAP_THRESHOLD_BYTES:
            return _read_array(stream, member.file_size)
        if member.compress_type != zipfile.ZIP_STORED:
            free_bytes = shutil.disk_usage(get_cache_directory("scratch")).free
            limits.check_limit(
                free_bytes, member.file_size, "bytes to decompress", "Set ISOFM_CACHE to a larger disk."
            )
            with open_temporary_file() as file:
                shutil.copyfileobj(stream, file)
                file.seek(0)
                return _read_array(file, member.file_size)
    with path.open("rb") as file:
        # A member's 30-byte header ends with the lengths of the two fields that precede its data.
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        return _read_array(file, member.file_size)


def _read_array(file: IO[bytes], byte_count: int) -> Array:
    """Read or memory-map the .npy in the next `byte_count` bytes of `file`."""
    start = file.tell()
    is_version_1 = npy.read_magic(file) == (1, 0)
    shape, fortran_order, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise IsofmError(
            "it contains pickled Python objects, which are never loaded. Save numbers or strings."
        )
    size = math.prod(shape) * dtype.itemsize
    if size > byte_count - (file.tell() - start):
        raise ValueError(f"too short for its shape {shape}")
    order: Literal["C", "F"] = "F" if fortran_order else "C"
    if byte_count < MMAP_THRESHOLD_BYTES:
        return np.frombuffer(bytearray(file.read(size)), dtype).reshape(shape, order=order)
    return np.memmap(file, dtype, "r", file.tell(), shape, order)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except IsofmError as error:
        raise IsofmError(f"Cannot read {str(path)!r}: {error}") from None
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise IsofmError(f"{str(path)!r} is corrupt or is not a NumPy {path.suffix} file: {error}") from error
