"""The HTML report of a comparison: scores, samples and paths."""

from pathlib import Path
from statistics import fmean

from isofm.studies import plots
from isofm.studies.column_plots import build_column_figure
from isofm.studies.formatting import describe_score, format_steps, get_distance_title
from isofm.studies.page import Figure, Section, write_page
from isofm.studies.plots import Curve
from isofm.studies.results import Results
from isofm.studies.visualization import build_geometry_figures, build_sample_row

MIN_HISTORY_STEPS = 2


def write_comparison_page(results: Results, path: Path, overwrite: bool) -> Path:
    """Write the report of `results` to the HTML file `path`, and return that path."""
    run_count = sum(map(len, results.variants.values()))
    introduction = (
        f"{run_count} run{'s' * (run_count > 1)}, scored against {results.source_name} from the same noise."
    )
    tables = [results.build_summary_table(), results.build_metrics_table()]
    charts = [
        _plot_distance_by_nfe(results),
        _plot_validation_history(results) or _plot_final_distance(results),
    ]
    sections = [
        Section("Quality", results.describe_protocol(), tables, charts),
        Section("Samples", figures=[_plot_samples(results)]),
        Section(
            "Paths",
            "A step follows a straight line, so a flow of lower curvature needs fewer steps.",
            figures=build_geometry_figures(results.load_generators(), results.scorer.reference),
        ),
    ]
    return write_page(path, "Few-step sampling, compared", introduction, sections, overwrite)


def _plot_samples(results: Results) -> Figure:
    reference, guidance = results.scorer.reference, results.first_score.guidance
    assert guidance is not None
    if reference.schema.table:
        return build_column_figure(results.load_generators(), reference, guidance)
    rows = [
        build_sample_row(label, generator, reference, results.steps, plots.get_color(index), guidance)
        for index, (label, generator) in enumerate(results.load_generators().items())
    ]
    caption = "The first seed of each variant, from the same noise."
    if not reference.schema.is_spatial:
        axis_names = ", then ".join(reference.schema.numeric_columns[:2]) or "the first two values"
        caption += f" The axes are {axis_names}, over the data's range."
    return Figure(caption, plots.plot_samples(rows), is_wide=True)


def _plot_distance_by_nfe(results: Results) -> Figure:
    curves = [
        Curve(
            label,
            [results.get_nfe(label, steps) for steps in results.steps],
            list(zip(*(results.get_distances(label, steps) for steps in results.steps), strict=True)),
        )
        for label in results.variants
    ]
    title = get_distance_title(results.first_score)
    png = plots.plot_curves(curves, "network evaluations", title, log_x=True, log_y=True)
    return Figure("Quality against the cost of a sample. A band is the range over seeds.", png)


def _plot_validation_history(results: Results) -> Figure | None:
    """The scores logged in training; None unless every run logged some, all with the same protocol."""
    steps = max(MIN_HISTORY_STEPS, *(runs[0].config.steps for runs in results.variants.values()))
    histories = {
        label: [run.get_validation_history(steps) for run in runs] for label, runs in results.variants.items()
    }
    all_histories = [history for by_seed in histories.values() for history in by_seed]
    scores = [record.score for history in all_histories for record in history]
    protocols = {(score.features, score.samples, score.references) for score in scores}
    if not all(all_histories) or len(protocols) != 1:
        return None
    curves = []
    for label, by_seed in histories.items():
        # Seeds may enter post-training at different validations, but all have the last ones.
        aligned = [history[-min(map(len, by_seed)) :] for history in by_seed]
        minutes = [fmean(record.seconds for record in records) / 60 for records in zip(*aligned, strict=True)]
        distances = [[record.score.distance for record in history] for history in aligned]
        curves.append(
            Curve(_format_legend(label, aligned[0][-1].score.steps_taken, steps), minutes, distances)
        )
    caption = f"Quality at {steps} steps during training. The time includes this validation. "
    if any(runs[0].config.post_training for runs in results.variants.values()):
        caption += "A post-trained model's curve omits pretraining, when it needs more steps. "
    png = plots.plot_curves(curves, "minutes of training", get_distance_title(scores[0]), log_y=True)
    return Figure(caption + describe_score(scores[0], "the training data"), png)


def _plot_final_distance(results: Results) -> Figure:
    steps = results.steps[-1]
    curves = [
        Curve(
            _format_legend(label, results.get_steps_taken(label, steps), steps),
            [fmean(run.seconds for run in runs) / 60],
            [[distance] for distance in results.get_distances(label, steps)],
        )
        for label, runs in results.variants.items()
    ]
    caption = f"Final quality at {format_steps(steps)}. Train with the setting eval_count to get curves."
    title = get_distance_title(results.first_score)
    return Figure(caption, plots.plot_curves(curves, "minutes of training", title, log_y=True))


def _format_legend(label: str, steps_taken: int, caption_steps: int) -> str:
    return label if steps_taken == caption_steps else f"{label} ({format_steps(steps_taken)})"
