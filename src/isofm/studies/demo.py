"""A two-minute offline comparison of the recipes on two small data sets."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from isofm.data import read
from isofm.data.outputs import check_output, check_outside_training_data, write_output_bytes
from isofm.studies import plots
from isofm.studies.page import Figure, Section, write_page
from isofm.studies.plots import SampleRow
from isofm.studies.results import DEFAULT_STEPS, Results
from isofm.studies.runs import train_run
from isofm.studies.scorer import TestScorer
from isofm.studies.visualization import (
    PRETRAINED_FLOW_NOTE,
    build_geometry_figures,
    build_sample_row,
    compute_paths,
)
from isofm.utils.errors import log
from isofm.utils.files import expand_path

RECIPES = ("fm", "iso", "fast")
# A time budget, divided among the recipes, makes the demo equally long on any machine.
TRAINING_MINUTES = {"gaussians": 0.45, "digits": 0.8}
HEADINGS = {"gaussians": "Eight Gaussians", "digits": "Handwritten digits"}
SAMPLE_COUNT = 500
SHARED_SETTINGS = {"compile": False, "eval_count": 0}
DATA_SETTINGS = {"gaussians": {}, "digits": {"post_training_loss": "frechet-offline"}}
INTRODUCTION = (
    "Plain flow matching (fm) learns curved paths, so a few long steps miss the data. In the same few "
    "seconds, iso and fast learn straighter paths, and fast is then post-trained for one step. "
    "Every panel starts from the same noise."
)


def demo(out: str | Path, *, overwrite: bool = False) -> Path:
    """Train each recipe on eight Gaussians and on handwritten digits, and compare their samples.

    Args:
        out: The directory for the runs, the report and `samples.png`.
        overwrite: Replace results that isofm did not write, and runs that cannot be resumed.

    Returns:
        The path of `out/report.html`.
    """
    out = expand_path(out)
    page_path, overview_path = (
        check_output(out / name, overwrite) for name in ("report.html", "samples.png")
    )
    check_outside_training_data(out)
    rows, sections = [], []
    for data, heading in HEADINGS.items():
        results = _compare_recipes(data, out, overwrite)
        rows += _build_sample_rows(results, heading)
        figures = build_geometry_figures(results.load_generators(), results.scorer.reference)
        sections.append(
            Section(heading, results.describe_protocol(), [results.build_summary_table()], figures)
        )
    caption = (
        f"Paths, real data, and samples. For digits, a flatter arc is straighter. {PRETRAINED_FLOW_NOTE}"
    )
    overview = Figure(caption, plots.plot_samples(rows, panel_inches=1.7), is_wide=True)
    write_output_bytes(overview_path, overview.png, overwrite)
    sections.insert(0, Section("Side by side", figures=[overview]))
    return write_page(page_path, "Straighter paths, fewer steps", INTRODUCTION, sections, overwrite)


def _compare_recipes(data: str, out: Path, overwrite: bool) -> Results:
    settings = SHARED_SETTINGS | DATA_SETTINGS[data] | {"minutes": TRAINING_MINUTES[data] / len(RECIPES)}
    variants = {}
    for recipe in RECIPES:
        log.info("Training %s on %s.", recipe, data)
        variants[recipe] = [
            train_run(data, out / f"{data}-{recipe}", settings | {"recipe": recipe}, overwrite)
        ]
    scorer = TestScorer(read(data, split="test"), n=SAMPLE_COUNT)
    return Results.from_runs(variants, scorer, data, DEFAULT_STEPS)


def _build_sample_rows(results: Results, heading: str) -> list[SampleRow]:
    reference, generators = results.scorer.reference, results.load_generators()
    paths = {recipe: compute_paths(generator, reference) for recipe, generator in generators.items()}
    return [
        replace(
            build_sample_row(
                f"{heading}: {recipe}", generator, reference, DEFAULT_STEPS, plots.get_color(index)
            ),
            paths=paths[recipe],
            extent=np.stack(list(paths.values())),
        )
        for index, (recipe, generator) in enumerate(generators.items())
    ]
