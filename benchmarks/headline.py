"""The default recipe at one evaluation, against guided flow matching at 64, with equal budgets.

The baseline's guidance is the best in DINOv2 on validation images. Repeating the command resumes it.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from image_runs import ImageRuns, cache_scores, create_parser, read_update_count
from timing import print_table

import isofm
from isofm.data.images import make_grid
from isofm.metrics.distances import frechet
from isofm.metrics.features import Features, load_features
from isofm.metrics.memorization import MemorizationDetector
from isofm.metrics.networks import load_dinov2
from isofm.utils.devices import select_device

BASELINE_STEPS = 32
GUIDANCE = (1.5, 2.5, 4.0, 6.0, 9.0)


class Scorer:
    def __init__(self, runs: ImageRuns, side: int, sample_count: int) -> None:
        self.runs, self.side, device = runs, side, select_device()
        self.counts = {"validation": sample_count // 4, "test": sample_count}
        batch_size = 16 if device.type == "cpu" else 256
        self.dinov2 = Features("dinov2", load_dinov2(device, side)[0], device, batch_size=batch_size)
        self.get_real_features = cache(self._load_real_features)

    def score(self, run: Path, split: str, **sampling: object) -> dict[str, float]:
        generator = isofm.load(run)

        def draw_images(count: int) -> np.ndarray:
            """The first 100 are the grid's, with a row for each class."""
            classes = generator.schema.classes
            labels = np.resize(np.repeat(classes, 100 // len(classes)), count).tolist() if classes else None
            return generator.sample(count, label=labels, seed=0, **sampling)

        scores = self.score_images(run, "-".join(map(str, sampling.values())), split, draw_images)
        return scores | {"nfe": generator.nfe(**sampling)}

    def score_images(
        self, directory: Path, name: str, split: str, draw_images: Callable[[int], np.ndarray]
    ) -> dict[str, float]:
        """The scores, and a grid of the test split's samples, are cached in `directory`."""
        count = self.counts[split]
        stem = f"{split}-{count}-{self.side}-{name}".rstrip("-")

        def compute_scores() -> dict[str, float]:
            images = draw_images(count)
            scores = {"dinov2": frechet(self.dinov2(torch.tensor(images)), self.get_real_features(split))}
            if split == "test":
                make_grid(images[:100]).save(directory / f"{stem}.png")
                scores |= self.runs.judge.score(images, self.runs.splits[split]) | self._detect_copies(images)
            return scores

        return cache_scores(directory / f"{stem}.json", compute_scores)

    def search_guidance(self, run: Path, **sampling: object) -> float:
        """The first guidance scale that the next one does not improve on."""

        def measure(guidance: float) -> float:
            return self.score(run, "validation", **sampling, guidance=guidance)["dinov2"]

        return next((low for low, high in pairwise(GUIDANCE) if measure(high) >= measure(low)), GUIDANCE[-1])

    def _load_real_features(self, split: str) -> torch.Tensor:
        path = self.runs.out / f"dinov2-{split}-{self.counts[split]}-{self.side}.npy"
        if not path.exists():
            np.save(path, self.dinov2(torch.tensor(self.runs.splits[split][: self.counts[split]])))
        return torch.from_numpy(np.load(path))

    def _detect_copies(self, images: np.ndarray) -> dict[str, float]:
        pixels = load_features("pixels", torch.device("cpu"))
        return MemorizationDetector(self.runs.training["images"], pixels).compute_metrics(
            pixels(torch.tensor(images))
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument(
        "--side", type=int, default=112, help="the resolution at which DINOv2 sees the images"
    )
    args = parser.parse_args()
    runs = ImageRuns(args)
    default, baseline = runs.train(recipe="fast"), runs.train(recipe="fm", times="wide")
    scorer, many_steps = (
        Scorer(runs, args.side, args.samples),
        {"steps": BASELINE_STEPS, "solver": "adams-bashforth"},
    )

    def create_row(name: str, run: Path, **sampling: object) -> list[object]:
        scores = scorer.score(run, "test", **sampling)
        figures = (f"{scores[key]:.4g}" for key in ("nfe", "dinov2", "fd", "recall", "copies"))
        return [name, f"{read_update_count(run):,}", *figures]

    rows = [create_row("the default", default), create_row("fm", baseline, **many_steps)]
    if isofm.load(baseline).metadata.supports_guidance:
        guidance = scorer.search_guidance(baseline, **many_steps)
        rows.append(create_row(f"fm, guidance {guidance:g}", baseline, **many_steps, guidance=guidance))
    print_table(args.name, ["training", "updates", "nfe", "DINOv2", "judge", "recall", "copies"], rows)


if __name__ == "__main__":
    main()
