"""Resumable training runs on real images, with cached scores. Shared by the image benchmarks.

DATA is a directory of NAME-train.npz and NAME-test.npz. The last 5,000 training images are the validation
split, on which settings are chosen. Reported scores are against the test split.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from judge import Judge
from timing import select_clock

import isofm
from isofm.model.run_directory import RunDirectory

VALIDATION_ROWS = 5000


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("name", choices=("fashion-mnist", "cifar10"))
    for path in ("--data", "--judge", "--out"):
        parser.add_argument(path, type=Path, required=True)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--updates", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unconditional", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="count process CPU time, not wall time")
    return parser


class ImageRuns:
    def __init__(self, args: argparse.Namespace) -> None:
        with np.load(args.data / f"{args.name}-train.npz") as file:
            self.training = {key: file[key][:-VALIDATION_ROWS] for key in ("images", "labels")}
            self.splits = {"validation": file["images"][-VALIDATION_ROWS:]}
        self.splits["test"] = np.load(args.data / f"{args.name}-test.npz")["images"]
        self.judge, self.out, self.flips = Judge(args.judge), args.out / args.name, args.name == "cifar10"
        self.counts_cpu_time = args.cpu_time
        names = ("minutes", "updates", "seed", "unconditional")
        self.overrides = {name: value for name in names if (value := getattr(args, name))}

    def train(self, **settings: object) -> Path:
        settings |= self.overrides
        run = self.out / "_".join(f"{key}-{value}" for key, value in sorted(settings.items()))
        with select_clock(self.counts_cpu_time):
            isofm.train(self.training, run, flips=self.flips, **settings)
        return run


def read_update_count(run: Path) -> int:
    return RunDirectory(run).read_metrics()[-1]["update"]


def cache_scores(path: Path, compute: Callable[[], dict[str, float]]) -> dict[str, float]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
