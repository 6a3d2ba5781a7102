"""Results go to stdout, and log messages and errors to stderr, with control characters escaped."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from isofm.utils.errors import log

RANK = os.environ.get("RANK", "0")  # set by torchrun
IS_MAIN_PROCESS = RANK == "0"


def print_result(result: object) -> None:
    """Print to stdout, in the main process only."""
    if IS_MAIN_PROCESS:
        _print_escaped(str(result), sys.stdout)


def print_error(message: str) -> None:
    """Print to stderr in any process, since it may be the only one that failed."""
    prefix = "isofm" if IS_MAIN_PROCESS else f"isofm (rank {RANK})"
    _print_escaped(f"{prefix}: {message}", sys.stderr)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the library's log messages of level INFO and above, in the main process only."""
    handler, previous_level = _StderrHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if IS_MAIN_PROCESS:
            # `sys.stderr` is read on each call, because a progress bar replaces it.
            _print_escaped(record.getMessage(), sys.stderr)


def _print_escaped(text: str, stream: TextIO) -> None:
    """Escape control characters, so that no file or class name can inject terminal escape sequences."""
    escaped = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    encoding = stream.encoding or "utf-8"
    print(escaped.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
