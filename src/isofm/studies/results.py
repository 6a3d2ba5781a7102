"""The scores of a comparison, and their tables."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Self

from isofm.data.outputs import write_output_bytes
from isofm.metrics.score import Score
from isofm.model.generator import Generator
from isofm.studies.formatting import (
    describe_score,
    format_number,
    format_source_name,
    format_steps,
    get_distance_title,
)
from isofm.studies.page import Cell, Table
from isofm.studies.runs import Variants
from isofm.studies.scorer import TestScorer
from isofm.utils.errors import IsofmError, format_parameter, log

DEFAULT_STEPS = (1, 2, 4)


def normalize_steps(steps: Sequence[int]) -> list[int]:
    """The distinct step counts in ascending order. Raises if there are none, or if one is below 1."""
    if not steps or min(steps) < 1:
        raise IsofmError(
            f"{format_parameter('steps')} needs one or more counts of at least 1, got {list(steps)}."
        )
    return sorted(set(steps))


@dataclass(frozen=True)
class Results:
    """`scores[label][steps]` holds one score for each run in `variants[label]`."""

    variants: Variants
    scorer: TestScorer
    source_name: str
    scores: Mapping[str, Mapping[int, Sequence[Score]]]

    @classmethod
    def from_runs(
        cls, variants: Variants, scorer: TestScorer, source: Any, steps: Sequence[int], guidance: float = 1.0
    ) -> Self:
        """Score every run at every step count. `source` is where the scorer's reference came from."""
        steps, scores = normalize_steps(steps), {}
        for label, runs in variants.items():
            log.info("Scoring %r.", label)
            scores_by_run = [scorer.score_run(run, steps, [guidance]) for run in runs]
            scores[label] = dict(zip(steps, zip(*scores_by_run, strict=True), strict=True))
        return cls(variants, scorer, format_source_name(source), scores)

    @property
    def steps(self) -> list[int]:
        return list(next(iter(self.scores.values())))

    @property
    def first_score(self) -> Score:
        """All scores share its protocol, apart from the step count and the solver."""
        return next(iter(self.scores.values()))[self.steps[0]][0]

    def get_nfe(self, label: str, steps: int) -> int:
        return max(score.nfe or 0 for score in self.scores[label][steps])

    def get_steps_taken(self, label: str, steps: int) -> int:
        return max(score.steps_taken for score in self.scores[label][steps])

    def get_distances(self, label: str, steps: int) -> list[float]:
        return [score.distance for score in self.scores[label][steps]]

    def load_generators(self) -> dict[str, Generator]:
        """The first seed's model of each variant."""
        return {label: runs[0].load_generator(self.scorer.device) for label, runs in self.variants.items()}

    def describe_protocol(self) -> str:
        score = self.first_score
        cells = (scores for by_steps in self.scores.values() for scores in by_steps.values())
        sentences = [describe_score(score, self.source_name, chain.from_iterable(cells))]
        fingerprints = {run.source["fingerprint"] for runs in self.variants.values() for run in runs}
        if self.scorer.reference_fingerprint in fingerprints:
            sentences.append("Those are the training data, so a model that memorizes them scores well.")
        guidance = "No guidance" if score.guidance == 1 else f"Guidance {score.guidance:g}"
        sentences.append(f"{guidance} while sampling.")
        configs = {label: runs[0].config for label, runs in self.variants.items()}
        sentences += [
            f"{label} learned guidance {config.learned_guidance:g} in training."
            for label, config in configs.items()
            if config.learned_guidance > 1
        ]
        sentences += [
            f"{label} is post-trained for {format_steps(config.steps)}."
            if score.guidance == 1
            else f"{label} is sampled from its pretrained flow, since its post-trained network is unguided."
            for label, config in configs.items()
            if config.post_training and self.variants[label][0].is_finished
        ]
        return " ".join(sentences)

    def build_summary_table(self) -> Table:
        """The primary distance of each variant at each step count, and its training budget."""
        header = [Cell("training")]
        header += [
            Cell(format_steps(steps), f"nfe {max(self.get_nfe(label, steps) for label in self.scores)}")
            for steps in self.steps
        ]
        header += [Cell("seeds"), Cell("network"), Cell("updates"), Cell("minutes")]
        rows = []
        for label, runs in self.variants.items():
            updates, seconds = fmean(run.update_count for run in runs), fmean(run.seconds for run in runs)
            distances = [self._build_distance_cell(label, steps) for steps in self.steps]
            budget = [str(len(runs)), runs[0].config.net, f"{updates:,.0f}", f"{seconds / 60:.2f}"]
            rows.append([Cell(label), *distances, *map(Cell, budget)])
        has_repeats = any(len(runs) > 1 for runs in self.variants.values())
        statistic = (
            "mean ± standard deviation over seeds" if has_repeats else "one seed, so its variance is unknown"
        )
        title = get_distance_title(self.first_score)
        caption = f"{title}: {statistic}. nfe is the maximum network evaluations per sample."
        if any(self.get_steps_taken(label, steps) != steps for label in self.scores for steps in self.steps):
            caption += (
                " Where a model does not support a column's step count, the cell gives the count taken."
            )
        return Table(caption, header, rows)

    def build_metrics_table(self) -> Table:
        """Every metric of each variant at each step count."""
        names = list(self.first_score.values)
        rows = [
            [Cell(label), Cell(str(steps)), Cell(str(scores[0].nfe))]
            + [_build_mean_cell([score.values[name] for score in scores]) for name in names]
            for label, scores_by_steps in self.scores.items()
            for steps, scores in scores_by_steps.items()
        ]
        header = [Cell(name) for name in ("training", "steps", "nfe", *names)]
        return Table("All metrics", header, rows, is_collapsed=True)

    def write_json(self, path: Path, overwrite: bool) -> None:
        """Write the summary table as text, and every score of every run."""
        runs = [
            {
                "label": label,
                "directory": run.path.name,
                "seed": run.config.seed,
                "updates": run.update_count,
                "seconds": run.seconds,
                "scores": [scores[index].as_dict() for scores in self.scores[label].values()],
            }
            for label, runs in self.variants.items()
            for index, run in enumerate(runs)
        ]
        header, *rows = self.build_summary_table().to_strings()
        content = {"protocol": self.describe_protocol(), "header": header, "rows": rows, "runs": runs}
        write_output_bytes(path, json.dumps(content, indent=1).encode(), overwrite)

    def _build_distance_cell(self, label: str, steps: int) -> Cell:
        means = {
            other: fmean(self.get_distances(other, steps))
            for other in self.variants
            if self.get_steps_taken(other, steps) <= steps  # a costlier sampler cannot be the column's best
        }
        is_best = len(means) > 1 and means.get(label) == min(means.values())
        cell = _build_mean_cell(self.get_distances(label, steps), is_best=is_best)
        if (steps_taken := self.get_steps_taken(label, steps)) == steps:
            return cell
        return replace(cell, annotation=f"{cell.annotation} ({format_steps(steps_taken)})".lstrip())


def _build_mean_cell(values: Sequence[float], *, is_best: bool = False) -> Cell:
    return Cell(format_number(fmean(values)), f"± {stdev(values):.2g}" if len(values) > 1 else "", is_best)
