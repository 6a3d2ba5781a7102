"""Listing the files of a data directory."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from isofm.utils.files import is_hidden

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".heic",  # unsupported by Pillow, and listed so that such files are reported
}  # fmt: skip


def is_image_file(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def is_parquet_file(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def iter_visible_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the non-hidden files under `directory` recursively, in a platform-independent order."""
    ancestors = (*ancestors, directory.resolve())
    for path in list_visible_entries(directory):
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:  # symlinks can form a cycle
            yield from iter_visible_files(path, ancestors)


def list_visible_entries(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if not is_hidden(path.name))
    return sorted(paths, key=lambda path: normalize_unicode(path.name))


def normalize_unicode(name: str) -> str:
    """Convert to NFC: macOS stores file names in decomposed form (NFD)."""
    return unicodedata.normalize("NFC", name)
