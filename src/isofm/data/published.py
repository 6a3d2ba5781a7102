"""CIFAR-10 and Fashion-MNIST in their publishers' formats, and the digits that ship with the package."""

import gzip
import struct
import tarfile
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pooch
from filelock import FileLock

from isofm.data.storage import Array, get_cache_directory
from isofm.utils.errors import IsofmError, log
from isofm.utils.files import write_atomically

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
CIFAR_BATCHES = {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]}
CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
IDX_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
# MNIST and its variants share file names, so Fashion-MNIST is identified by the CRC-32 of its labels.
FASHION_LABEL_CRCS = (0x2ED6E46A, 0x242BC73F)

CHECKSUMS = {
    CIFAR_ARCHIVE: "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}


def load_cifar10(split: str) -> dict[str, Any]:
    directory = get_cache_directory("cifar10")
    if missing := [name for name in CIFAR_BATCHES[split] if not (directory / name).exists()]:
        with tarfile.open(_download_file("cifar10", CIFAR_URL, CIFAR_ARCHIVE)) as archive:
            for member in archive:
                name = Path(member.name).name
                if name in missing and (batch := archive.extractfile(member)):
                    with write_atomically(directory / name) as temporary_path:
                        temporary_path.write_bytes(batch.read())
    return _read_cifar(directory, split)


def load_fashion_mnist(split: str) -> dict[str, Any]:
    images, labels = (_download_file("fashion-mnist", FASHION_URL, f"{name}.gz") for name in IDX_FILES[split])
    return _read_idx_pair(images, labels)


def load_digits(split: str) -> dict[str, Any]:
    """16 x 16 handwritten digits: see digits.txt for their source and license."""
    with (resources.files("isofm.data") / "digits.npz").open("rb") as file, np.load(file) as arrays:
        rows = slice(4000) if split == "train" else slice(4000, None)
        return {key: arrays[key][rows] for key in ("images", "labels")}


PUBLISHED_DATASETS = {"cifar10": load_cifar10, "fashion-mnist": load_fashion_mnist, "digits": load_digits}


def read_published_directory(directory: Path, split: str) -> dict[str, Any] | None:
    """Read a directory of CIFAR-10 binary or IDX files. Returns None if it contains neither."""
    for candidate in (directory, directory / "cifar-10-batches-bin"):
        if any(candidate.glob("*_batch*.bin")):
            return _read_cifar(candidate, split)
    if any(directory.glob("*-images-idx3-ubyte*")):
        names = (name if (directory / name).is_file() else f"{name}.gz" for name in IDX_FILES[split])
        return _read_idx_pair(*(directory / name for name in names))
    if (directory / "data_batch_1").exists() or (directory / "cifar-10-batches-py").exists():
        raise IsofmError(
            f"{str(directory)!r} is CIFAR-10's Python version, whose pickles are never loaded. "
            f"Pass the name cifar10, or unpack {CIFAR_URL}{CIFAR_ARCHIVE}."
        )
    return None


def _download_file(dataset: str, url: str, name: str) -> Path:
    directory = get_cache_directory(dataset)
    with FileLock(directory / "lock"):  # under torchrun, one process downloads and the rest wait
        if not (directory / name).exists():
            log.info(f"Downloading {url}{name}")
        try:
            return Path(pooch.retrieve(url + name, CHECKSUMS[name], name, directory))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise IsofmError(
                f"Could not download {url}{name} ({cause}). Put that file in {str(directory)!r}, "
                "pass a directory that contains the data, or try `digits`, which needs no download."
            ) from error


def _read_cifar(directory: Path, split: str) -> dict[str, Any]:
    """Each record is a label, and then the red, green and blue planes."""
    batches = [np.frombuffer(_read_bytes(directory / name), np.uint8) for name in CIFAR_BATCHES[split]]
    for name, batch in zip(CIFAR_BATCHES[split], batches, strict=True):
        if len(batch) % 3073 or len(batch) < max(map(len, batches)):
            raise IsofmError(f"{str(directory / name)!r} is truncated. Download it again.")
    records = np.concatenate(batches).reshape(-1, 3073)
    images = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return {"images": images, "labels": records[:, 0], "classes": CIFAR_CLASSES}


def _read_idx_pair(images: Path, labels: Path) -> dict[str, Any]:
    arrays: dict[str, Any] = {"images": _read_idx(images, ndim=3), "labels": _read_idx(labels, ndim=1)}
    if zlib.crc32(arrays["labels"]) in FASHION_LABEL_CRCS:
        arrays["classes"] = FASHION_CLASSES
    return arrays


def _read_idx(path: Path, ndim: int) -> Array:
    """The format is a magic number, the big-endian length of each axis, and the bytes."""
    try:
        contents = gzip.decompress(_read_bytes(path)) if path.suffix == ".gz" else _read_bytes(path)
        _, *shape = struct.unpack_from(f">{1 + ndim}I", contents)
        return np.frombuffer(contents, np.uint8, offset=4 + 4 * ndim).reshape(shape).copy()
    except IsofmError:
        raise
    except (ValueError, EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise IsofmError(f"{str(path)!r} is corrupt ({error}). Download it again.") from error


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise IsofmError(f"{str(path)!r} is missing. The directory needs all of the publisher's files.")
    return path.read_bytes()
