"""File access. Writes are atomic: a crash or a full disk never leaves a truncated file."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isofm.utils.errors import IsofmError
from isofm.utils.signals import exit_on_sigterm

SYSTEM_FILE_NAMES = {"Thumbs.db", "desktop.ini", "Icon\r", "__MACOSX", "lost+found", "@eaDir"}


class WriteError(IsofmError, OSError):
    """A failed write. It keeps the `errno` of its cause."""


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` as a shell does. `Path.expanduser` would raise for a name such as `~draft.csv`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_hidden(name: str) -> bool:
    """Whether a directory entry is hidden, or was created by the operating system."""
    return name.startswith(".") or name in SYSTEM_FILE_NAMES


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Name `path` in an `OSError`, which after a failed `write` names no file."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        blocking_file = next(filter(os.path.isfile, path.parents), None)
        cause = f"{str(blocking_file)!r} is not a directory" if blocking_file else error.strerror or error
        translated = WriteError(f"Cannot write {str(path)!r}: {cause}.")
        translated.errno = error.errno
        raise translated from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` once it is written and synced to disk.

    It replaces any file. For a path that the user chose, call `isofm.data.outputs.write_output`.
    """
    temporary = path.with_name(f".partial-{os.getpid()}-{path.name}")
    with exit_on_sigterm(), translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            with suppress(OSError):  # it would mask the error of the write
                temporary.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(expand_path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise IsofmError(f"Cannot read the settings in {path} as UTF-8 TOML: {error}") from error
