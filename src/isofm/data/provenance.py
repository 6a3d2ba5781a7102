"""Records of the files that isofm wrote, and of the directories that runs were trained on.

They are kept in the cache directory, in a tree that mirrors the absolute paths, so outputs need neither a
marker nor a sidecar file. Without its record a file counts as the user's, so losing one loses no data.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from isofm.data.storage import get_cache_directory
from isofm.utils.files import write_text

OUTPUT_RECORD, TRAINING_RECORD = ".output.json", ".training.json"


def register_output(output: Path, files: Iterable[Path]) -> None:
    """Record that isofm wrote `files`: the file `output` itself, or those in that directory."""
    _write_record(output, OUTPUT_RECORD, {str(file.resolve()): _hash_file(file) for file in files})


def register_training_data(source_name: str | None, run: Path) -> None:
    """Record that the run directory `run` trains on this data, which is the user's from now on."""
    if (data := get_source_path(source_name)) is None:
        return
    with suppress(OSError):
        _get_record_path(data, OUTPUT_RECORD).unlink()
    if data.is_dir():
        runs = [*_list_training_runs(data), str(run.resolve())]
        _write_record(data, TRAINING_RECORD, dict.fromkeys(runs))


def get_source_path(source_name: str | None) -> Path | None:
    """The path in a result of `get_source_name`; None for a built-in dataset or data in memory."""
    return Path(source_name) if source_name and Path(source_name).is_absolute() else None


def list_own_files(output: Path) -> list[Path]:
    """The files that isofm wrote as `output`, less those since edited, linked or made read-only."""
    with suppress(OSError):
        return _list_unchanged_files(_get_record_path(output, OUTPUT_RECORD))
    return []


def list_own_files_below(directory: Path) -> list[Path]:
    """`list_own_files` for every output inside `directory`."""
    with suppress(OSError):
        records = _get_record_path(directory, OUTPUT_RECORD).parent.glob(f"*/**/{OUTPUT_RECORD}")
        return sorted(file for record in records for file in _list_unchanged_files(record))
    return []


def find_training_directory(path: Path) -> Path | None:
    """The directory that is or contains `path`, and that an existing run was trained on."""
    absolute = Path(os.path.abspath(path))  # noqa: PTH100 - readers follow the symlinks in a directory
    for directory in (absolute, *absolute.parents, *path.resolve().parents):
        if _list_training_runs(directory) and any(directory.glob("*")):
            return directory
    return None


def _list_training_runs(directory: Path) -> list[str]:
    with suppress(OSError):
        runs = _read_record(_get_record_path(directory, TRAINING_RECORD))
        return [run for run in runs if Path(run, "run.json").exists()]
    return []


def _list_unchanged_files(record: Path) -> list[Path]:
    digests = {Path(name): digest for name, digest in _read_record(record).items()}
    return [
        file
        for file, digest in digests.items()
        if file.is_file() and not is_protected(file) and _hash_file(file) == digest
    ]


def is_protected(file: Path) -> bool:
    """Whether `file` is a symlink or read-only. isofm writes neither."""
    return file.is_symlink() or not file.stat().st_mode & 0o200


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_record_path(path: Path, name: str) -> Path:
    path = path.resolve()
    return get_cache_directory("provenance").joinpath(path.drive.strip("\\:"), *path.parts[1:], name)


def _read_record(record: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_record(path: Path, name: str, content: dict[str, Any]) -> None:
    with suppress(OSError):  # a read-only cache must not fail a command
        write_text(_get_record_path(path, name), json.dumps(content))
