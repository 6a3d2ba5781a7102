"""`isofm.train` and `isofm.distill`: from data or a teacher to a trained model."""

import errno
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from isofm.flow.replay import RNGState
from isofm.model.generator import Generator
from isofm.model.run_directory import RunDirectory
from isofm.training.config import Config, load_config
from isofm.training.distillation import DistillationPlan
from isofm.training.logger import Callback
from isofm.training.plan import Plan, TrainingPlan, read_saved_config
from isofm.training.run import TrainingRun
from isofm.utils.devices import select_device
from isofm.utils.distributed import init_process_group
from isofm.utils.errors import IsofmError, format_parameter, translate_memory_errors


def train(
    data: Any,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    net: str | nn.Module | None = None,
    overwrite: bool = False,
    callback: Callback | None = None,
    start_time: float | None = None,
    **settings: Any,
) -> Generator:
    """Train a model, or resume the run in `out`.

        generator = isofm.train("photos/", out="runs/photos", minutes=10)

    Args:
        data: A known name, a directory, a file, an array or tensor, a dict of them, or a torch Dataset.
        out: The run directory. Without one, nothing is kept on disk.
        config: A TOML file of settings. Keywords override it.
        net: A network's name, or your own module of (x, t), followed by any labels and condition of the
            data. The module is trained in place; the generator holds its EMA.
        overwrite: Start anew, replacing the run in `out` or any files there that have a run's file names.
        callback: Called in the main process with a flat dict for each logged record: "update", "seconds" and
            "epoch", with the losses, with scores such as "score/steps=1/fd", or with the "preview" path.
        start_time: The `time.monotonic()` from which `minutes` counts; by default, now.
        settings: Any field of `isofm.Config`.

    Returns:
        The trained model's `Generator`.
    """
    return _run(
        lambda directory: TrainingPlan(data, directory, config, net, settings),
        out,
        overwrite,
        callback,
        start_time,
    )


def distill(
    model: str | Path | nn.Module,
    data: Any = None,
    *,
    out: str | Path | None = None,
    prompts: str | Path | Sequence[str] | None = None,
    convention: Any = None,
    shape: Sequence[int] | None = None,
    config: str | Path | None = None,
    overwrite: bool = False,
    callback: Callback | None = None,
    start_time: float | None = None,
    **settings: Any,
) -> Generator:
    """Turn a trained diffusion or flow model into a one-step model, or resume the run in `out`.

        generator = isofm.distill("google/ddpm-cifar10-32", "cifar10", out="runs/ddpm")

    Args:
        model: A diffusers pipeline or an isofm run, as a directory or a Hub ID; or your own module of
            (x, time), followed by any labels and condition of the data. The module is not changed.
        data: Real examples to match, in any form that `train` reads. Without them, the teacher is matched.
        prompts: For a text model without data, a list of prompts, or a text file with one on each line.
        convention: For a module, its `Convention`, `NoiseSchedule` or diffusers scheduler.
        shape: For a module without data, the shape of one example.
        out, config, overwrite, callback, start_time, settings: As in `train`.

    Returns:
        The distilled model's `Generator`.
    """
    requested = load_config(config, **settings)
    create_plan = partial(DistillationPlan, model, data, prompts, convention, shape, requested=requested)
    return _run(create_plan, out, overwrite, callback, start_time)


def _run(
    create_plan: Callable[[RunDirectory], Plan],
    out: str | Path | None,
    overwrite: bool,
    callback: Callback | None,
    start_time: float | None,
) -> Generator:
    start_time = time.monotonic() if start_time is None else start_time
    with init_process_group() as group, ExitStack() as stack:
        if out is None:
            out = group.all_gather(stack.enter_context(tempfile.TemporaryDirectory()))[0]
        directory = RunDirectory(Path(out), overwrite)
        plan = create_plan(directory)
        group.barrier()  # every process has read the directory before the main one changes it
        stack.enter_context(_translate_resource_errors(plan.config, directory.path))
        stack.callback(RNGState(select_device(plan.config.device)).restore)
        if group.is_main_process:
            stack.enter_context(directory.lock())
            if read_saved_config(directory) != plan.saved_config:
                raise IsofmError(
                    f"Another command has just started a run in {directory.path}. "
                    f"Choose a new {format_parameter('out')}."
                )
        return TrainingRun(plan, directory, group).train(start_time, callback)


def plan(
    data: Any,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    net: str | nn.Module | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Config:
    """The resolved config that `train` would use. Nothing is written."""
    directory = None if out is None else RunDirectory(Path(out), overwrite)
    return TrainingPlan(data, directory, config, net, settings).config


@contextmanager
def _translate_resource_errors(config: Config, out: Path) -> Iterator[None]:
    memory_message = (
        f"Out of memory at {format_parameter('batch_size', config.batch_size)}. Repeat the command with "
        f"{format_parameter('accumulate', 2 * config.accumulate)}, which splits the same batch into more "
        f"passes, or choose a smaller {format_parameter('net')}."
    )
    try:
        with translate_memory_errors(memory_message):
            yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise IsofmError(
            f"The disk is full. Any checkpoint in {out} is intact: free some space and repeat the command."
        ) from error
