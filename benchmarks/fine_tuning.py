"""Fine-tuning against training from scratch, on a few images of classes that the parent has not seen.

DATA is a directory of NAME-train.npz and NAME-test.npz. The parent is trained on the other classes. The last
5,000 training images are the validation split, on which settings are chosen.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from image_runs import VALIDATION_ROWS, cache_scores, read_update_count
from judge import Judge
from timing import print_table

import isofm

SAMPLE_COUNT = 2000


def train_run(data: dict[str, np.ndarray], run: Path, *, cpu_time: bool, **settings: object) -> Path:
    clock = time.process_time if cpu_time else time.monotonic
    with mock.patch("isofm.training.budget.time", SimpleNamespace(monotonic=clock)):
        isofm.train(data, run, start_time=clock(), **settings)
    return run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("fashion-mnist", "cifar10"))
    for path in ("--data", "--judge", "--out"):
        parser.add_argument(path, type=Path, required=True)
    parser.add_argument("--parent", type=Path, help="a run on other classes; by default, one is trained")
    parser.add_argument("--parent-minutes", type=float, default=3)
    parser.add_argument("--new-classes", type=int, nargs="+", default=[7, 8, 9])
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--cpu-time", action="store_true", help="count process CPU time, not wall time")
    for run in ("--scratch", "--tuned"):
        parser.add_argument(run, type=json.loads, default={}, help="settings for that run, as JSON")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    training, test = (dict(np.load(args.data / f"{args.name}-{split}.npz")) for split in ("train", "test"))
    validation = {key: rows[-VALIDATION_ROWS:] for key, rows in training.items()}
    held_out = test if args.split == "test" else validation
    reference = held_out["images"][np.isin(held_out["labels"], args.new_classes)]
    images, labels = (training[key][:-VALIDATION_ROWS] for key in ("images", "labels"))
    is_new = np.isin(labels, args.new_classes)

    def select_rows(rows: np.ndarray) -> dict[str, np.ndarray]:
        # The prefix keeps a class from matching one of the same number in a parent of other data.
        return {"images": images[rows], "labels": np.char.add(f"{args.name}-", labels[rows].astype(str))}

    out = args.out / f"{args.name}-{'-'.join(map(str, args.new_classes))}"
    parent = args.parent or train_run(
        select_rows(~is_new),
        out / f"parent-{args.parent_minutes:g}-minutes",
        cpu_time=args.cpu_time,
        minutes=args.parent_minutes,
    )
    data = select_rows(np.random.default_rng(args.seed).permutation(np.flatnonzero(is_new))[: args.images])

    def score_run(run: Path) -> dict[str, float]:
        samples = isofm.load(run).sample(SAMPLE_COUNT, seed=0)
        (score,) = isofm.evaluate(samples, data["images"], features="pixels")
        return Judge(args.judge).score(samples, reference) | {"copies": score.values["copies"]}

    results, distances = [], []
    for name, settings in {"scratch": args.scratch, "tuned": args.tuned | {"init": parent}}.items():
        settings |= {"minutes": args.minutes, "seed": args.seed}
        parts = (f"{key}-{Path(str(value)).name}" for key, value in sorted(settings.items()))
        run = train_run(data, out / f"{args.images}_{'_'.join(parts)}", cpu_time=args.cpu_time, **settings)
        scores = cache_scores(run / f"{args.split}.json", partial(score_run, run))
        distances.append(scores["fd"])
        figures = (scores["fd"], scores["fd"] / distances[0], scores["recall"], scores["copies"])
        results.append([name, read_update_count(run), *(f"{figure:.2f}" for figure in figures)])
    header = ["run", "updates", "distance", "over scratch's", "recall", "copies"]
    print_table(f"{args.images} images, {args.minutes:g} minutes, {args.split} split", header, results)


if __name__ == "__main__":
    main()
