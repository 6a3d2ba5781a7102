"""The notation that every function here shares.

A velocity is any callable `velocity(x, t)`, or `velocity(x, t, condition)`, with `x` and the result of
shape (B, ...) and `t` of shape (B,). A condition is a tensor, or a tuple or dict of tensors, with one row
per example. Noise is at t = 0 and data at t = 1, unless a `Convention` specifies otherwise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from isofm.utils.errors import IsofmError
from isofm.utils.torch_private import tree_leaves

type Velocity = Callable[..., Tensor]
type Condition = Any


def evaluate_velocity(velocity: Velocity, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
    """Call `velocity`, and raise `IsofmError` if its output shape differs from `x` and could broadcast.

    Args:
        velocity: A callable of (x, t), or of (x, t, condition).
        x: The states, (B, ...).
        t: Their times, (B,).
        condition: The third argument of `velocity`, omitted if None.

    Returns:
        The unmodified output, (B, ...).
    """
    output: object = velocity(x, t) if condition is None else velocity(x, t, condition)
    if not isinstance(output, Tensor) or output.shape != x.shape:
        received = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise IsofmError(
            f"The velocity must return a tensor shaped like x, {tuple(x.shape)}, but returned {received}. "
            "Wrap the model in a function that extracts the prediction, such as model(x, t).sample."
        )
    return output


def get_condition_tensors(condition: Condition, rows: int) -> list[Tensor]:
    """Flatten a condition, and raise `IsofmError` unless each leaf is None or a tensor of `rows` rows.

    Args:
        condition: None, a tensor, or a tuple or dict of tensors.
        rows: The batch size B.

    Returns:
        The tensors, each (B, ...).
    """
    leaves = [leaf for leaf in tree_leaves(condition) if leaf is not None]
    for leaf in leaves:
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (rows,):
            received = f"shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise IsofmError(
                f"condition must contain tensors with one row for each of the {rows} examples; "
                f"got {received}. Expand it to the batch size, or capture it in a closure."
            )
    return leaves


def broadcast_rows(values: Tensor, x: Tensor) -> Tensor:
    """Append axes of size 1 to `values`, so that it broadcasts against the leading axes of `x`.

    Args:
        values: A tensor with at most `x.ndim` axes, typically (B,).
        x: The reference tensor, (B, ...).

    Returns:
        `values` with `x.ndim` axes, typically (B, 1, ..., 1).
    """
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def promote_to_float32(x: Tensor) -> Tensor:
    """Cast to float32, unless the dtype is float64.

    Args:
        x: A tensor of any shape.

    Returns:
        `x` in float32 or float64, not copied if its dtype is unchanged.
    """
    return x.to(torch.promote_types(x.dtype, torch.float32))


@contextmanager
def disable_gradients() -> Iterator[None]:
    """Enter `torch.no_grad()`, and clear the autocast cache on exit.

    Otherwise a later pass in the same autocast region would reuse cached weights that have no gradient.
    """
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()
