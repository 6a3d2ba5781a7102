"""Handling SIGINT and SIGTERM, so that a checkpoint is saved and temporary files are removed."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that either signal sets, and raise KeyboardInterrupt at the end if it is set.

    A second Ctrl-C is not deferred. Outside the main thread, which gets no signals, nothing is deferred.
    """
    requested = threading.Event()

    def request_stop(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    handled = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request_stop) for number in handled}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if requested.is_set():
        raise KeyboardInterrupt


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `SystemExit`, so that `finally` blocks run. An installed handler is kept."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
