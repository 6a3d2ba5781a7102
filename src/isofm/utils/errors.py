"""The exception for invalid input, the logger, and the formatting of their messages."""

import difflib
import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

log = logging.getLogger("isofm")


class IsofmError(ValueError):
    """Invalid input. The message names the cause and the remedy."""


def _format_keyword(name: str, value: object) -> str:
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


parameter_formatter: ContextVar[Callable[[str, object], str]] = ContextVar(
    "parameter_formatter", default=_format_keyword
)
"""The command line sets this, so that the same messages name its flags."""


def format_parameter(name: str, value: object = None) -> str:
    """A parameter, with its value if given, as the caller's interface spells it."""
    return parameter_formatter.get()(name, value)


def format_names(names: Sequence[str], limit: int = 12) -> str:
    """Names for a message: quoted, so that control characters never reach the terminal."""
    shown = ", ".join(repr(name[:200]) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def suggest_name(name: str, known: Sequence[str]) -> str:
    """The sentences that follow "there is no such name": the closest match, and the choices."""
    folded = {candidate.casefold(): candidate for candidate in known}
    closest = difflib.get_close_matches(name.casefold(), folded, n=1)
    suggestion = f"Did you mean {folded[closest[0]]!r}? " if closest else ""
    return f"{suggestion}Choose from {format_names(known)}."


@contextmanager
def translate_memory_errors(message: str) -> Iterator[None]:
    """Raise an `IsofmError` with `message` if an allocation fails on any device."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU and on MPS, torch raises a plain RuntimeError.
        phrases = ("allocate memory", "out of memory", "not enough memory", "bad_alloc")
        has_memory_type = type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)
        if not (has_memory_type or any(phrase in str(error) for phrase in phrases)):
            raise
        raise IsofmError(message) from error


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise IsofmError(
            f'{error.name} is not installed. In the isofm checkout, run: pip install ".[{extra}]"'
        ) from error
