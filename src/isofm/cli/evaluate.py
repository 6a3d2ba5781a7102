"""`isofm eval`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from isofm.cli.output import print_result
from isofm.cli.parameters import STRICT_INTEGER, BatchSize, Device, Features, Samples, Seed, Solver
from isofm.utils.errors import log

if TYPE_CHECKING:
    from isofm.metrics.score import Score


def evaluate_samples(
    source: str,
    /,
    *,
    data: str,
    steps: Annotated[tuple[int, ...], STRICT_INTEGER] = (),
    guidance: tuple[float, ...] = (1.0,),
    solver: Solver = None,
    features: Features = None,
    n: Samples = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    seed: Seed = 0,
    weights: Path | None = None,
    training: str | None = None,
    copies: Annotated[bool, Parameter(negative="--no-copies")] = True,
    condition_images: tuple[str, ...] = (),
    resolution: str | None = None,
    label_column: str | None = None,
    skip_columns: Annotated[tuple[str, ...] | None, Parameter(consume_multiple=True)] = None,
    skip_incomplete: bool = False,
    batch_size: BatchSize = None,
    device: Device = None,
) -> None:
    """Score a run, or samples from anywhere, against data.

    Args:
        source: A run directory, a model file, or samples in any form that train reads.
        data: The real examples, or an .npz of mu and sigma.
        steps: The solver step counts to score. By default the post-trained count, or else 1, 2 and 4.
        guidance: The guidance scales to score. 1 is none.
        as_json: Print a list of scores, each with its protocol.
        weights: A local copy of the standard FID network's file.
        training: The training examples for the copy check, if --data is a held-out set.
        copies: Check whether samples are copies of training examples.
        condition_images: Directories of images that are paired with --data by file name, as in train.
            For a run's own data, by default the run's.
        resolution: Read existing sample images, and the data, at N or HxW pixels.
        label_column: A table's class column.
        skip_columns: Table columns to skip. By default, those that the run skipped.
        skip_incomplete: Skip table rows that have empty cells.
    """
    from isofm.metrics.evaluation import evaluate

    scores = evaluate(
        source,
        data,
        steps=steps or None,
        guidance=guidance,
        solver=solver,
        features=features,
        n=n,
        seed=seed,
        weights=weights,
        training=training,
        copies=copies,
        condition_images=condition_images,
        resolution=resolution,
        label_column=label_column,
        skip_columns=skip_columns,
        skip_incomplete=skip_incomplete,
        batch_size=batch_size,
        device=device,
    )
    if scores[0].caution:
        log.warning("Caution: %s.", scores[0].caution)
    print_result(
        json.dumps([score.as_dict() for score in scores], indent=2) if as_json else _format_table(scores)
    )


def _format_table(scores: Sequence["Score"]) -> str:
    """A line for the protocol that the scores share, and aligned columns for the rest."""
    shared = scores[0].as_dict()
    varying = ("steps", "nfe", "guidance")
    shared["solver"] = " and ".join(dict.fromkeys(score.solver for score in scores if score.solver)) or None
    del shared["values"], shared["caution"]
    protocol = [
        f"{name} {value}" for name, value in shared.items() if name not in varying and value is not None
    ]
    rows = [[*varying, *scores[0].values]]
    for score in scores:
        numbers = (score.steps, score.nfe, score.guidance, *score.values.values())
        rows.append(["-" if number is None else f"{number:.5g}" for number in numbers])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([", ".join(protocol), *("  ".join(map(str.rjust, row, widths)) for row in rows)])
