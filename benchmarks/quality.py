"""The penalty's effect on real images, by an external judge. Repeating the command resumes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from image_runs import ImageRuns, cache_scores, create_parser, read_update_count
from timing import print_table

import isofm

FM, ISO = {"recipe": "fm"}, {"recipe": "iso"}


@dataclass(frozen=True)
class Study:
    variants: list[dict]
    shared: dict
    steps: tuple[int, ...]
    samples: int


STUDIES = {
    "paper": Study([FM, ISO], {"net": "unet-s"}, (1, 2, 4), 10_000),
    "automatic": Study(
        [FM, ISO | {"strength": "auto"}], {"net": "unet-xs", "updates": 1200}, (1, 2, 16), 2000
    ),
    "sensitivity": Study(
        [
            FM,
            *(ISO | {"strength": strength} for strength in (4, 12, 24)),
            *(ISO | {"strength": 12, "alpha": alpha} for alpha in (1, 4)),
            *(ISO | {"strength": 12, "lookahead": lookahead} for lookahead in ("beta", 0.05)),
            ISO | {"strength": 12, "p_iso": 0.5},
            *(ISO | {"strength": strength, "squared": True} for strength in (0.25, 1)),
            *(recipe | {"times": "wide"} for recipe in (FM, ISO)),
        ],
        {"net": "unet-xs", "updates": 1200},
        (1, 2, 16),
        2000,
    ),
}


def iter_rows(runs: ImageRuns, study: Study, variant: dict) -> Iterator[list]:
    name = ", ".join(f"{key} {value}" for key, value in variant.items())
    try:
        run = runs.train(**study.shared | variant)
    except isofm.IsofmError as error:  # a sweep may diverge
        yield [name, str(error).partition(".")[0]]
        return
    for steps in study.steps:

        def compute_scores(steps: int = steps) -> dict[str, float]:
            images = isofm.load(run).sample(study.samples, steps=steps, seed=0)
            return runs.judge.score(images, runs.splits["test"])

        scores = cache_scores(run / f"judged-{study.samples}-{steps}.json", compute_scores)
        yield [name, f"{read_update_count(run):,}", steps, scores["fd"], scores["recall"]]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("study", choices=STUDIES)
    args = parser.parse_args()
    runs, study = ImageRuns(args), STUDIES[args.study]
    rows = chain.from_iterable(iter_rows(runs, study, variant) for variant in study.variants)
    print_table(f"{args.study}, {args.name}", ["training", "updates", "steps", "fd", "recall"], rows)


if __name__ == "__main__":
    main()
