"""`isofm sample`."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from isofm.cli.output import print_result
from isofm.cli.parameters import STRICT_INTEGER, BatchSize, Device, Guidance, Run, Seed, Solver, Steps
from isofm.utils.errors import IsofmError, log

if TYPE_CHECKING:
    from isofm.data import Dataset


def write_samples(
    run: Run,
    /,
    *,
    n: Annotated[int | None, STRICT_INTEGER, Parameter(name="-n")] = None,
    out: Path,
    steps: Steps = None,
    guidance: Guidance = 1.0,
    label: str | None = None,
    condition: tuple[str, ...] = (),
    prompt: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    impute: Path | None = None,
    solver: Solver = None,
    seed: Seed = 0,
    batch_size: BatchSize = None,
    device: Device = None,
    float32: bool = False,
    overwrite: bool = False,
) -> None:
    """Write samples, in the units and layout of the training data.

    Args:
        n: The number of samples. By default, one for each prompt or condition.
        out: An .npz, .npy, .csv or .parquet file, a .png for one grid, or a directory for one PNG each.
        label: The class to sample. By default, all of them in the data's proportions.
        condition: A vector's values, an .npy, .npz or table of rows, or a condition image or a directory
            of them. Give several as NAME=PATH.
        prompt: The text to draw. Repeat the flag for several.
        impute: A table whose empty cells and absent columns are generated. Its other cells are kept.
        float32: Do not compute images in bfloat16.
        overwrite: Replace a file that isofm did not write, or the samples in a directory.
    """
    from isofm.data import write
    from isofm.model.condition_files import read_conditions
    from isofm.model.generator import load
    from isofm.model.run_directory import RunDirectory
    from isofm.utils.distributed import init_process_group

    directory = RunDirectory(run.parent if run.suffix == ".safetensors" else run)
    if impute is not None:
        if n or label or condition or prompt or solver or guidance != 1:
            raise IsofmError(
                "--impute combines only with --overwrite, --steps, --seed, --batch-size and --device."
            )
        generator = load(run, device=device)
        directory.protect_training_data()
        generator.impute(impute, out=out, overwrite=overwrite, steps=steps, seed=seed, batch_size=batch_size)
        print_result(out)
        return
    with init_process_group() as group:
        generator = load(run, device=device)
        generator.bfloat16 &= not float32
        rows, labels = read_conditions(condition, generator.schema)
        n = max([len(prompt or [""]), *map(len, rows.values())]) if n is None else n
        batches = generator.batches(
            n,
            steps=steps,
            label=labels if label is None and generator.schema.classes else label,
            condition=rows or None,
            prompt=prompt,
            guidance=guidance,
            solver=solver,
            seed=seed,
            batch_size=batch_size,
            group=group,
        )
        if group.is_main_process:
            directory.protect_training_data()
            write(_track_progress(batches, n), n, out, overwrite)
        else:
            deque(batches, maxlen=0)
    sampler = generator.create_sampler(steps, guidance, solver)
    log.info("Wrote %s samples: steps %d, nfe %d.", f"{n:,}", sampler.steps, sampler.nfe)
    print_result(out)


def _track_progress(batches: Iterable["Dataset"], sample_count: int) -> Iterator["Dataset"]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Sampling", total=sample_count)
        for batch in batches:
            yield batch
            progress.advance(task, len(batch))
