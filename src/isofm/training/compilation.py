"""`torch.compile` as an optimization: where it fails, as without Python.h, training continues eagerly."""

from collections.abc import Callable

import torch
from torch import nn

from isofm.utils.errors import format_parameter, log
from isofm.utils.torch_private import is_compiler_error


def compile_with_fallback[**P, R](module: nn.Module, update: Callable[P, R]) -> Callable[P, R]:
    """Compile `module` in place, and wrap `update`, which runs its forward and backward passes."""
    try:
        module.compile(dynamic=False)
    except RuntimeError as error:  # torch does not support this version of Python
        _log_failure(error)
        return update
    has_failed = False

    def run_update(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal has_failed
        if not has_failed:
            try:
                return update(*args, **kwargs)
            except RuntimeError as error:
                if not is_compiler_error(error):
                    raise
                _log_failure(error)
                module.zero_grad()
                has_failed = True
        with torch.compiler.set_stance("force_eager"):
            return update(*args, **kwargs)

    return run_update


def _log_failure(error: Exception) -> None:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = next((line for line in lines if "fatal error" in line), lines[0])
    log.warning(
        f"torch.compile failed, so training continues without it ({cause.strip()[-200:]}). "
        f"{format_parameter('compile', False)} skips the attempt."
    )
