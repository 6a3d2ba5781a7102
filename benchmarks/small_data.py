"""Quality on small data, by W1 as a multiple of that between two real samples.

Each W1 is on 1,500 standardized points, and is the mean of ten draws. Real points are held out.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from timing import print_table

import isofm
from isofm.data import Dataset, read
from isofm.metrics.distances import wasserstein
from isofm.processors import create_processor

POINTS, DRAWS, STEPS = 1500, 10, (1, 32)
STRENGTHS = (0, 4, 12, 24, 48)


class Split:
    def __init__(self, data: Dataset) -> None:
        self.rng, self.processor = np.random.default_rng(0), create_processor(data.schema).fit(data)
        self.holdout, self.training = map(data.take, np.split(self.rng.permutation(len(data)), [2 * POINTS]))
        self.baseline = np.mean(
            [self._compute_distance(self._sample_real(self.training)) for _ in range(DRAWS)]
        )

    def measure_ratio(self, generator: isofm.Generator, steps: int) -> float:
        draws = (generator.sample(POINTS, steps=steps, seed=seed) for seed in range(DRAWS))
        return np.mean(list(map(self._compute_distance, draws))) / self.baseline

    def _sample_real(self, part: Dataset) -> np.ndarray:
        return self.rng.choice(part.examples, POINTS, replace=False)

    def _compute_distance(self, examples: np.ndarray) -> float:
        pair = examples, self._sample_real(self.holdout)
        return wasserstein(*(self.processor.encode(torch.tensor(rows)) for rows in pair))


def measure_rarest_fraction(points: np.ndarray) -> float:
    """Of the toy rare-modes, whose modes lie at the fifths of a turn."""
    fifths = np.round(5 * np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi))
    return np.mean(fifths == -1)


def measure_default(name: str, split: Split, minutes: float) -> Iterator[list[str]]:
    generator = isofm.train(split.training, minutes=minutes)
    yield [name, *(f"{split.measure_ratio(generator, steps):.2f}" for steps in STEPS)]
    if name == "rare-modes":
        fractions = (
            measure_rarest_fraction(generator.sample(50_000, steps=steps, seed=0)) for steps in STEPS
        )
        yield [
            f"its rarest mode, {measure_rarest_fraction(split.training.examples):.2%}",
            *map("{:.2%}".format, fractions),
        ]


def measure_strengths(name: str, split: Split, updates: int) -> list[str]:
    *fixed, automatic = (
        split.measure_ratio(isofm.train(split.training, recipe="iso", strength=strength, updates=updates), 2)
        for strength in (*STRENGTHS, "auto")
    )
    return [name, *(f"{each:.2f}" for each in (*fixed, automatic)), f"{automatic / min(fixed) - 1:+.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("default", "weights"))
    parser.add_argument("data", nargs="+", help="names of toy data sets, or tables")
    parser.add_argument("--label-column", help="of the tables; it is left out")
    parser.add_argument("--minutes", type=float, default=1, help="for the study default")
    parser.add_argument("--updates", type=int, default=3000, help="for the study weights")
    args = parser.parse_args()

    def read_split(source: str) -> Split:
        column = args.label_column if source.endswith((".csv", ".parquet")) else None
        return Split(read(source, label_column=column, unconditional=True))

    if args.study == "default":
        rows = (row for name in args.data for row in measure_default(name, read_split(name), args.minutes))
        print_table("The default recipe, by steps", ["data", *map(str, STEPS)], rows)
    else:
        header = ["data", *map(str, STRENGTHS), "auto", "auto over the best"]
        rows = (measure_strengths(name, read_split(name), args.updates) for name in args.data)
        print_table("Two steps with independent pairing, by strength", header, rows)


if __name__ == "__main__":
    main()
