"""The files that format 1 read from a directory. Its runs resume only on the same examples."""

import re
from collections.abc import Sequence
from pathlib import Path

from isofm.data.listing import is_image_file, is_parquet_file, iter_visible_files, list_visible_entries

TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = ("test", "testing", "val", "valid", "validation")


def find_training_directory(directory: Path) -> Path:
    subdirectories = [
        path
        for path in list_visible_entries(directory)
        if path.is_dir()
        and path.name.lower() not in HELD_OUT_NAMES
        and any(is_image_file(file) or is_parquet_file(file) for file in iter_visible_files(path))
    ]
    has_splits = len(subdirectories) == 1 and subdirectories[0].name.lower() in TRAINING_NAMES
    return subdirectories[0] if has_splits else directory


def select_training_shards(shards: Sequence[Path]) -> list[Path]:
    training = [file for file in shards if "train" in (re.split(r"[-_.]", file.name)[0], file.parent.name)]
    return training or list(shards)
