"""Writing to a path that the user chose. By default, only isofm's own unchanged output is replaced."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from isofm.data import provenance
from isofm.data.listing import iter_visible_files
from isofm.utils.errors import IsofmError, format_parameter
from isofm.utils.files import expand_path, translate_write_errors, write_atomically
from isofm.utils.locks import lock_path
from isofm.utils.signals import handle_stop_signals


@contextmanager
def write_output(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which atomically becomes the file `path` if `check_output` allows that."""
    path = check_output(path, overwrite)
    with lock_path(path, path.with_name(f".{path.name}.isofm-lock")):
        for leftover in path.parent.glob(f".partial-*-{glob.escape(path.name)}"):  # of a killed command
            if leftover.name.split("-", 2)[2] == path.name:
                leftover.unlink()
        with write_atomically(path) as temporary:
            yield temporary
            check_output(path, overwrite)  # writing may have taken hours
        provenance.register_output(path, [path])


def write_output_bytes(path: Path, content: bytes, overwrite: bool) -> None:
    with write_output(path, overwrite) as temporary:
        temporary.write_bytes(content)


def check_output(path: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Raise unless `write_output` may write this file, and return its path with `~` expanded.

    Call it before slow work whose result is written only at the end.
    """
    path = expand_path(path)
    if path.is_dir():
        raise IsofmError(f"{str(path)!r} is a directory. Choose another name for the file.")
    if overwrite or not os.path.lexists(path):
        return path
    is_plain_file = path.is_file() and not provenance.is_protected(path)
    if is_plain_file and (path.stat().st_size == 0 or provenance.list_own_files(path)):
        return path
    raise IsofmError(
        f"{str(path)!r} exists, and isofm did not write it, or it has since been changed or trained on. "
        f"Choose another path, or pass {format_parameter('overwrite', True)} to replace it."
    )


@contextmanager
def write_output_directory(directory: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary directory, whose files move into `directory` once all are written.

    `directory` must be new or empty. With `overwrite`, the files replace those of the same names and
    isofm's earlier output there, and any other files stay.
    """
    directory = expand_path(directory)
    _check_output_directory(directory, overwrite)
    with lock_path(directory, directory / ".isofm-lock"), translate_write_errors(directory):
        _check_output_directory(directory, overwrite)  # another command may have just finished
        temporary = directory / ".partial-samples"
        shutil.rmtree(temporary, ignore_errors=True)  # of a killed command
        try:
            temporary.mkdir()
            yield temporary
            _check_output_directory(directory, overwrite)
            with handle_stop_signals():
                _move_files(temporary, directory)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def check_outside_training_data(path: Path) -> None:
    """Raise if samples or images at `path` would be read as training data. `overwrite` does not lift this."""
    if directory := provenance.find_training_directory(expand_path(path)):
        raise IsofmError(
            f"{format_parameter('out', str(path))} is inside the data directory {str(directory)!r}, where "
            "generated samples would be read as training data. Choose a path beside it."
        )


def _check_output_directory(directory: Path, overwrite: bool) -> None:
    if directory.exists() and not directory.is_dir():
        raise IsofmError(f"{str(directory)!r} is a file. Choose another name for the directory.")
    if not overwrite and directory.exists() and any(iter_visible_files(directory)):
        raise IsofmError(
            f"{str(directory)!r} is not an empty directory. Choose a new path, or pass "
            f"{format_parameter('overwrite', True)} to replace the samples in it."
        )


def _move_files(source: Path, directory: Path) -> None:
    previous_files = provenance.list_own_files(directory)
    for file in previous_files:
        file.unlink()
    for subdirectory in {file.parent for file in previous_files} - {directory.resolve()}:
        with suppress(OSError):  # it holds other files too
            subdirectory.rmdir()
    names = [file.relative_to(source) for file in source.rglob("*") if file.is_file()]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(directory / name)
    provenance.register_output(directory, (directory / name for name in names))
