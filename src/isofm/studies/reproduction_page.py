"""The report of a reproduction: Table 1, the measured ratios beside the paper's, and Figures 1 to 6."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from isofm.data import Dataset
from isofm.data.outputs import write_output_bytes
from isofm.metrics.score import Score
from isofm.studies import plots
from isofm.studies.formatting import describe_score, format_number, format_steps, get_distance_title
from isofm.studies.page import Cell, Figure, Section, Table, write_page
from isofm.studies.paper import EXPERIMENTS, PAIRS, SCALES, STEPS, Experiment
from isofm.studies.plots import Array, Curve, SampleRow
from isofm.studies.runs import Run
from isofm.studies.visualization import build_geometry_figures

NOT_RUN_CELLS = (Cell("not run"),) * len(STEPS)
CIFAR10_SIZE_AND_RESOLUTION = (50_000, "32x32")

FIGURE_NUMBERS = ("1a", "1b", "2", "3a", "3b", "4a", "4b", "5", "6")
OUTPUT_NAMES = ("report.html", "table.md", *(f"figure-{number}.png" for number in FIGURE_NUMBERS))


@dataclass(frozen=True)
class ExperimentResult:
    """A run's scores at `STEPS`: at the selected guidance scale and, if measured, without guidance."""

    run: Run
    selected: Sequence[Score]
    unguided: Sequence[Score] | None


@dataclass(frozen=True)
class ReproductionPage:
    scale: str
    source_name: str
    test_name: str
    results: Mapping[Experiment, ExperimentResult]
    toy_runs: Mapping[str, Run]
    toy_data: Dataset
    device: str | None

    def write(self, out: Path, overwrite: bool) -> Path:
        """Write the report, `table.md` and the figures into `out`, and return the report's path."""
        toy_generators = {method: run.load_generator(self.device) for method, run in self.toy_runs.items()}
        paths = dict(zip(("1a", "1b"), build_geometry_figures(toy_generators, self.toy_data), strict=True))
        samples = {
            "2": self._plot_two_step_samples(PAIRS[0]),
            "5": self._plot_samples_by_steps(PAIRS[0]),
            "6": self._plot_samples_by_steps(PAIRS[3]),
        }
        curves = {
            number + panel: self._plot_training_curves(is_conditional, steps)
            for number, is_conditional in (("3", True), ("4", False))
            for panel, steps in (("a", 2), ("b", 4))
        }
        scope, protocol = self._describe_scope(), self._describe_protocol()
        tables = [self._build_main_table(), self._build_ratio_table(), self._build_metrics_table()]
        markdown = "\n\n".join([scope, protocol, *(table.to_markdown() for table in tables)])
        write_output_bytes(out / "table.md", f"{markdown}\n".encode(), overwrite)
        for number, figure in (paths | curves | samples).items():
            write_output_bytes(out / f"figure-{number}.png", figure.png, overwrite)
        validation_score = self.results[EXPERIMENTS[0]].run.get_validation_history(2)[0].score
        validation_protocol = describe_score(validation_score, "the training set")
        sections = [
            Section("Table 1", protocol, tables),
            Section("Paths", "Two small models of eight Gaussians.", figures=_number_figures(paths)),
            Section("Training", validation_protocol, figures=_number_figures(curves)),
            Section("Samples", figures=_number_figures(samples)),
        ]
        return write_page(
            out / "report.html", f"The Iso-FM study at {self.scale} scale", scope, sections, overwrite
        )

    @property
    def _first_score(self) -> Score:
        return self.results[EXPERIMENTS[0]].selected[0]

    def _describe_scope(self) -> str:
        """How this study differs from the paper's."""
        run, score = self.results[EXPERIMENTS[0]].run, self._first_score
        if self.scale == "paper":
            matches_cifar10 = (score.references, score.resolution) == CIFAR10_SIZE_AND_RESOLUTION
            is_comparable = score.distance_name == "fid" and matches_cifar10
            caveat = " The paper measures FID on CIFAR-10, so only the ratios are comparable."
            scope = f"The paper's training configuration, on {self.source_name}."
            return scope if is_comparable else scope + caveat
        config = run.config
        budget = f"{config.minutes:g} minutes" if config.minutes else f"{run.update_count:,} updates"
        return (
            f"A reduced study, not the paper's: {config.net} on {self.source_name}, {budget} per run "
            f"at batch size {config.batch_size}, one seed. The paper trains DiT-S/2 on CIFAR-10 for "
            "2,500 epochs at batch size 256, so only the ratios are comparable."
        )

    def _describe_protocol(self) -> str:
        study = SCALES[self.scale]
        choices = ", ".join(f"{scale:g}" for scale in study.guidance_scales)
        selection = (
            f"Each cell is the final model. Conditional runs use the guidance scale among {choices} that "
            "scores best on validation images held out from training."
            if study.validation_size
            else f"As in the paper, each cell is the best score over the epochs and over guidance {choices}."
        )
        return f"{describe_score(self._first_score, self.test_name)} {selection}"

    def _build_main_table(self) -> Table:
        header = [Cell("setup"), Cell("method")]
        header += [Cell(format_steps(steps), study) for study in ("(here)", "(paper)") for steps in STEPS]
        rows = []
        for experiment, result in self.results.items():
            measured = [
                Cell(
                    format_number(score.distance),
                    f"(g {score.guidance:g}, nfe {score.nfe})" * experiment.is_conditional,
                )
                for score in result.selected
            ]
            published = [Cell(f"{fid:.2f}") for fid in experiment.fid] if experiment.fid else NOT_RUN_CELLS
            rows.append([Cell(experiment.setup), Cell(experiment.method), *measured, *published])
        caption = (
            f"{get_distance_title(self._first_score)}, and the FID that the paper reports. g is the "
            "guidance scale; a guided step costs two network evaluations (nfe), and any other step one."
        )
        return Table(caption, header, rows, label_column_count=2)

    def _build_ratio_table(self) -> Table:
        rows = []
        for fm, iso in PAIRS:
            baseline, penalized = self.results[fm], self.results[iso]
            ratios = {"here": _format_score_ratios(baseline.selected, penalized.selected)}
            if fm.is_conditional and baseline.unguided and penalized.unguided:
                ratios["here, unguided"] = _format_score_ratios(baseline.unguided, penalized.unguided)
            ratios["paper"] = _format_ratios(fm.fid, iso.fid) if fm.fid and iso.fid else NOT_RUN_CELLS
            rows += [[Cell(fm.setup), Cell(study), *cells] for study, cells in ratios.items()]
        header = [Cell("setup"), Cell("study"), *(Cell(format_steps(steps)) for steps in STEPS)]
        caption = "FM's distance divided by Iso-FM's. Above 1, the penalty helps."
        return Table(caption, header, rows, label_column_count=2)

    def _build_metrics_table(self) -> Table:
        names = list(self._first_score.values)
        rows = []
        for experiment, result in self.results.items():
            unguided = [score for score in result.unguided or () if score not in result.selected]
            for score in [*result.selected, *unguided]:
                sampling = [str(score.steps), f"{score.guidance:g}", str(score.nfe)]
                metrics = [format_number(score.values[name]) for name in names]
                rows.append(
                    [Cell(text) for text in (experiment.setup, experiment.method, *sampling, *metrics)]
                )
        header = [Cell(name) for name in ("setup", "method", "steps", "guidance", "nfe", *names)]
        return Table("All metrics", header, rows, label_column_count=2, is_collapsed=True)

    def _plot_training_curves(self, is_conditional: bool, steps: int) -> Figure:
        histories = {
            experiment.legend: result.run.get_validation_history(steps)
            for experiment, result in self.results.items()
            if experiment.is_conditional == is_conditional
        }
        curves = [
            Curve(
                legend, [record.epoch for record in history], [[record.score.distance for record in history]]
            )
            for legend, history in histories.items()
        ]
        title = get_distance_title(histories["FM"][0].score)
        guidance = "unguided" if SCALES[self.scale].validation_size else "at the best guidance scale"
        caption = (
            f"Conditional runs at {steps} steps, {guidance}."
            if is_conditional
            else f"Unconditional runs at {steps} steps."
        )
        return Figure(caption, plots.plot_curves(curves, "epoch", f"{title} at {steps} steps", log_y=True))

    def _generate_panel(self, experiment: Experiment, steps: int, n: int) -> tuple[str, Array]:
        """A title, and `n` samples of the final model at the selected guidance scale."""
        result = self.results[experiment]
        guidance = result.selected[STEPS.index(steps)].guidance
        assert guidance is not None
        title = format_steps(steps) + f", guidance {guidance:g}" * experiment.is_conditional
        return title, result.run.load_generator(self.device).sample(n, steps=steps, guidance=guidance, seed=0)

    def _plot_two_step_samples(self, pair: Sequence[Experiment]) -> Figure:
        panels = {}
        for experiment in pair:
            title, images = self._generate_panel(experiment, steps=2, n=64)
            panels[f"{experiment.legend}, {title}"] = images
        png = plots.plot_samples(
            [SampleRow(f"{self.source_name}, {self.scale} scale", panels)], panel_inches=3.9
        )
        return Figure("Conditional samples at two steps, from the same noise.", png, is_wide=True)

    def _plot_samples_by_steps(self, pair: Sequence[Experiment]) -> Figure:
        rows = [
            SampleRow(
                experiment.legend, dict(self._generate_panel(experiment, steps, n=36) for steps in STEPS)
            )
            for experiment in pair
        ]
        caption = f"Final samples from the same noise: {pair[0].setup}."
        return Figure(caption, plots.plot_samples(rows, panel_inches=2.6), is_wide=True)


def _number_figures(figures: Mapping[str, Figure]) -> list[Figure]:
    """The figures with their numbers in the paper in their captions."""
    return [
        replace(figure, caption=f"Figure {number}. {figure.caption}") for number, figure in figures.items()
    ]


def _format_score_ratios(numerators: Sequence[Score], denominators: Sequence[Score]) -> Sequence[Cell]:
    return _format_ratios(
        [score.distance for score in numerators], [score.distance for score in denominators]
    )


def _format_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> Sequence[Cell]:
    return [Cell(f"{a / b:.2f}x") for a, b in zip(numerators, denominators, strict=True)]
