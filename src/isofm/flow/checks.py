"""Argument validation shared by several functions."""

from numbers import Integral

from torch import Tensor

from isofm.utils.errors import IsofmError, format_parameter


def check_integer(name: str, value: object, *, minimum: int) -> int:
    """Raise `IsofmError` unless `value` is an integer of at least `minimum`.

    Args:
        name: The parameter name for the error message.
        value: The argument to validate.
        minimum: The inclusive lower bound.

    Returns:
        `value` as a Python int.
    """
    if not isinstance(value, Integral) or int(value) < minimum:
        raise IsofmError(f"{format_parameter(name)} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_times(t: Tensor, x: Tensor, time_scale: float, remedy: str) -> None:
    """Raise `IsofmError` unless `t` has one value in [0, time_scale] per row of `x`.

    The range check synchronizes with the device.

    Args:
        t: Times, (B,), optionally with trailing axes of size 1.
        x: The batch, (B, ...).
        time_scale: The upper bound of `t`.
        remedy: A sentence to append to the out-of-range error.
    """
    if not isinstance(t, Tensor) or t.shape[:1] != x.shape[:1] or t.numel() != len(x):
        received = f"shape {tuple(t.shape)}" if isinstance(t, Tensor) else repr(t)
        raise IsofmError(f"t must be a tensor with one time per row of x, ({len(x)},); got {received}.")
    if (t.float() / time_scale - 0.5).abs().max() > 0.505:  # tolerance for bfloat16 rounding
        raise IsofmError(f"t must lie between 0 and {time_scale:g}; got {t.min():g} to {t.max():g}. {remedy}")
