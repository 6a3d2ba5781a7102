"""`isofm compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from isofm.cli.output import print_result
from isofm.cli.parameters import (
    STRICT_INTEGER,
    ConfigFile,
    Data,
    Features,
    Guidance,
    Samples,
    SettingsWithoutSteps,
    StepCounts,
    validate_settings,
)
from isofm.utils.errors import IsofmError


def compare_recipes(
    data: Data,
    /,
    *,
    out: Path,
    recipes: tuple[str, ...] = ("fm", "iso", "fast"),
    sweep: tuple[str, ...] = (),
    seeds: Annotated[int, STRICT_INTEGER] = 1,
    steps: StepCounts = (1, 2, 4),
    guidance: Guidance = 1.0,
    features: Features = None,
    n: Samples = None,
    reference: str | None = None,
    reference_condition_images: tuple[str, ...] = (),
    config: ConfigFile = None,
    overwrite: bool = False,
    settings: SettingsWithoutSteps = None,
) -> None:
    """Train recipes, or a sweep of a setting, on matched seeds and budgets, and write a report.

    Args:
        out: The directory for the runs and the report.
        recipes: The recipes to train.
        sweep: SETTING=A,B,C. Several of these give every combination. steps=1,2 sets the step counts to
            post-train for.
        seeds: The number of runs of each configuration.
        reference: The data to score against. By default DATA, by its test split if it has one.
        reference_condition_images: The condition images of --reference, if it is not DATA.
        overwrite: Replace results that isofm did not write, and runs that cannot be resumed.
    """
    explicit, grid = validate_settings(settings), _parse_sweeps(sweep)
    from isofm.studies.compare import compare

    scoring: dict[str, Any] = {"steps": steps, "guidance": guidance, "features": features, "n": n}
    print_result(
        compare(
            data,
            out,
            recipes=recipes,
            sweep=grid,
            seeds=seeds,
            reference=reference,
            reference_condition_images=reference_condition_images,
            config=config,
            overwrite=overwrite,
            **scoring,
            **explicit,
        )
    )


def _parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, _, values = sweep.partition("=")
        if not name or not values:
            raise IsofmError(f"--sweep takes SETTING=A,B,C, as in strength=4,12; got {sweep!r}.")
        grid.setdefault(name.replace("-", "_"), []).extend(value.strip() for value in values.split(","))
    return grid
