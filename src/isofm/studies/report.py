"""Score existing runs with one protocol, and compare them in a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isofm.data.outputs import check_output
from isofm.data.reading import get_source_name
from isofm.metrics.features import FeatureExtractor
from isofm.studies.comparison_page import write_comparison_page
from isofm.studies.results import DEFAULT_STEPS, Results
from isofm.studies.runs import Run, group_runs
from isofm.studies.scorer import TestScorer
from isofm.utils.errors import IsofmError, format_parameter
from isofm.utils.files import expand_path


def report(
    runs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    data: Any = None,
    condition_images: Sequence[str | Path] = (),
    steps: Sequence[int] = DEFAULT_STEPS,
    guidance: float = 1.0,
    features: str | FeatureExtractor | None = None,
    n: int | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Score runs, and write a self-contained HTML report.

    Args:
        runs: Run directories. Those that have the same data and differ only in their seed share a row.
        out: The .html file to write.
        data: The reference, split as in `evaluate`. By default, the data that the runs were trained on.
        condition_images: Those of `data`, as in `train`. For the runs' own data, by default theirs.
        steps: The solver step counts to score.
        guidance: The classifier-free guidance scale; 1 is none.
        features: As in `evaluate`, except that images default to "random", which needs no download.
        n: The number of samples for each score; 2,000 by default.
        device: By default, the best available.
        overwrite: Replace `out` even if isofm did not write it.

    Returns:
        The path of the report.
    """
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise IsofmError(f"{format_parameter('out')} must be an .html file, got {str(out)!r}.")
    out = check_output(out, overwrite)
    paths = [runs] if isinstance(runs, str | Path) else runs
    if not paths:
        raise IsofmError("There is nothing to report. Give at least one run directory.")
    unique_runs = [Run(path) for path in dict.fromkeys(expand_path(path).resolve() for path in paths)]
    if data is None:
        data, *other_sources = {run.source["data"] for run in unique_runs}
        if data is None or other_sources:
            raise IsofmError(
                f"The runs do not name one data set. Give {format_parameter('data')} to score them against."
            )
    schemas = {run: run.load_generator("cpu").schema for run in unique_runs}
    # The reference is read as for the run with the most conditions. The others ignore those they lack.
    first_run = max(
        schemas, key=lambda run: (len(schemas[run].condition_images), schemas[run].has_continuous_condition)
    )
    schema = schemas[first_run]
    for run in unique_runs:
        if (shape := schemas[run].shape) != schema.shape:
            raise IsofmError(
                f"{run.path.name!r} generates examples of shape {shape} and {first_run.path.name!r} "
                f"of shape {schema.shape}, so their scores are not comparable. Report them separately."
            )
    condition_images = condition_images or first_run.directory.get_condition_images(get_source_name(data))
    scorer = TestScorer.from_source(data, schema, first_run.config, features, n, device, condition_images)
    results = Results.from_runs(group_runs(unique_runs), scorer, data, steps, guidance)
    return write_comparison_page(results, out, overwrite)
