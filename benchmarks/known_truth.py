"""Four distributions whose statistics are known exactly, and the error of a sampler on each.

    python benchmarks/known_truth.py [PROBLEM ...] [--minutes 1 | --updates 3000] [--seeds 3]

It trains the default on each problem, and `isofm.isokinetic` in a plain loop on a standard normal, which is
the problem two-lines. The exit status is 1 if an error exceeds its limit.

`draw_data(rng, row_count)` returns a dict of arrays for `isofm.train`. `measure_errors(sample)` returns
errors that must not exceed the problem's `limits`. Each is the maximum over the conditions or directions.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import isofm

type Array = NDArray[np.floating]
type Sampler = Callable[[int, Array | None], Array]
"""`sample(count, condition)` returns (count, D) in the data's units. `condition` is (count, 1) or None."""

ROW_COUNT = 20_000
SAMPLE_COUNT = 20_000


class Problem(NamedTuple):
    draw_data: Callable[[np.random.Generator, int], dict[str, Array]]
    measure_errors: Callable[[Sampler], dict[str, float]]
    limits: dict[str, float]


def sample_at_condition(sample: Sampler, condition: float) -> Array:
    """Scalar samples that all have the same `condition`."""
    count = SAMPLE_COUNT // 4
    return sample(count, np.full((count, 1), condition, np.float32))[:, 0]


def compute_std[T: (float, Array)](condition: T) -> T:
    """The true standard deviation: 0.05 at condition 0 and 0.5 at condition 1."""
    return 0.05 + 0.45 * condition


def draw_conditional_std(rng: np.random.Generator, row_count: int) -> dict[str, Array]:
    condition = rng.random((row_count, 1))
    data = 2 * condition + compute_std(condition) * rng.standard_normal((row_count, 1))
    return {"data": data.astype(np.float32), "condition": condition.astype(np.float32)}


def measure_conditional_std(sample: Sampler) -> dict[str, float]:
    ratios = [sample_at_condition(sample, c).std() / compute_std(c) for c in (0.1, 0.3, 0.5, 0.7, 0.9)]
    return {"std_error": float(np.abs(np.subtract(ratios, 1)).max())}


MODE_MEANS = np.array([-2.0, 0.0, 2.0])
MODE_STD = 0.1
MODE_RADIUS = 4 * MODE_STD  # contains 99.99% of a mode


def compute_mode_weights(condition: Array) -> Array:
    """(N, 3) for conditions (N, 1). An outer mode has weight 0.05 at condition 0.1 or 0.9."""
    return np.hstack([condition / 2, np.full_like(condition, 0.5), (1 - condition) / 2])


def draw_conditional_modes(rng: np.random.Generator, row_count: int) -> dict[str, Array]:
    condition = rng.random((row_count, 1))
    mode_index = rng.multinomial(1, compute_mode_weights(condition)).argmax(1)
    data = MODE_MEANS[mode_index, None] + MODE_STD * rng.standard_normal((row_count, 1))
    return {"data": data.astype(np.float32), "condition": condition.astype(np.float32)}


def measure_conditional_modes(sample: Sampler) -> dict[str, float]:
    conditions = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    samples = np.stack([sample_at_condition(sample, c) for c in conditions])
    weights = (np.abs(samples[..., None] - MODE_MEANS) < MODE_RADIUS).mean(1)
    return {
        "weight_error": float(np.abs(weights - compute_mode_weights(conditions[:, None])).max()),
        "fraction_between_modes": float(1 - weights.sum(1).min()),
    }


# A first-order autoregressive process in 48 dimensions. Its eigenvalues range from 0.053 to 15.
COVARIANCE = 0.9 ** np.abs(np.subtract.outer(np.arange(48), np.arange(48)))


def draw_correlated_gaussian(rng: np.random.Generator, row_count: int) -> dict[str, Array]:
    data = rng.standard_normal((row_count, len(COVARIANCE))) @ np.linalg.cholesky(COVARIANCE).T
    return {"data": data.astype(np.float32)}


def measure_correlated_gaussian(sample: Sampler) -> dict[str, float]:
    samples = sample(SAMPLE_COUNT, None)
    eigenvalues, eigenvectors = np.linalg.eigh(COVARIANCE)
    return {
        "coordinate_variance_error": float(np.abs(samples.var(0) - 1).max()),
        "eigenvector_variance_error": float(np.abs((samples @ eigenvectors).var(0) / eigenvalues - 1).max()),
    }


ANGLE_STD = 0.1
ANGLE_RADIUS = 4 * ANGLE_STD


def draw_wrapped_angle(rng: np.random.Generator, row_count: int) -> dict[str, Array]:
    """A normal distribution around pi, wrapped to [-pi, pi)."""
    data = (ANGLE_STD * rng.standard_normal((row_count, 1))) % (2 * np.pi) - np.pi
    return {"data": data.astype(np.float32)}


def measure_wrapped_angle(sample: Sampler) -> dict[str, float]:
    angles = sample(SAMPLE_COUNT, None)[:, 0]
    return {
        "fraction_far_from_pi": float((np.abs(np.abs(angles) - np.pi) > ANGLE_RADIUS).mean()),
        "weight_error": float(abs((angles > 0).mean() - 0.5)),
    }


PROBLEMS = {
    "conditional-std": Problem(draw_conditional_std, measure_conditional_std, {"std_error": 0.1}),
    "conditional-modes": Problem(
        draw_conditional_modes,
        measure_conditional_modes,
        {"weight_error": 0.03, "fraction_between_modes": 0.02},
    ),
    "correlated-gaussian": Problem(
        draw_correlated_gaussian,
        measure_correlated_gaussian,
        {"coordinate_variance_error": 0.08, "eigenvector_variance_error": 0.08},
    ),
    "wrapped-angle": Problem(
        draw_wrapped_angle, measure_wrapped_angle, {"fraction_far_from_pi": 0.02, "weight_error": 0.03}
    ),
}
STEP_COUNTS = (1, 32)

TWO_LINES = "two-lines"
TWO_LINES_STEP_COUNTS, TWO_LINES_UPDATES, TWO_LINES_LIMIT = (2, 4, 128), 5000, 0.25


def measure_default(problem: Problem, seed: int, **budget: float) -> dict[int, dict[str, float]]:
    """Train the default on `problem`, and return its errors by step count."""
    generator = isofm.train(problem.draw_data(np.random.default_rng(seed), ROW_COUNT), seed=seed, **budget)

    def draw_samples(steps: int, count: int, condition: Array | None) -> Array:
        return generator.sample(count, steps=steps, condition=condition, seed=seed)

    return {steps: problem.measure_errors(partial(draw_samples, steps)) for steps in STEP_COUNTS}


def measure_two_lines(seed: int, updates: int) -> dict[int, float]:
    """Train an MLP with the default penalty on a 2-D standard normal, and return its variance by steps."""
    torch.manual_seed(seed)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(128, 128), nn.SiLU())]
    net = nn.Sequential(nn.Linear(2 + 8, 128), nn.SiLU(), *hidden, nn.Linear(128, 2))

    def predict_velocity(x: Tensor, t: Tensor) -> Tensor:
        return net(torch.cat([x, torch.cos(torch.pi * t[:, None] * torch.arange(8))], dim=1))

    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        (x0, x1), t = torch.randn(2, 256, 2), torch.randn(256).sigmoid()
        v, penalty = isofm.isokinetic(predict_velocity, torch.lerp(x0, x1, t[:, None]), t)
        optimizer.zero_grad()
        (nn.functional.mse_loss(v, x1 - x0) + penalty).backward()
        optimizer.step()
        schedule.step()
    noise = torch.randn(SAMPLE_COUNT, 2)
    return {
        steps: isofm.sample(predict_velocity, noise, steps).var(0).mean().item()
        for steps in TWO_LINES_STEP_COUNTS
    }


def main() -> None:
    from timing import print_table  # the tests import this module without its directory on the path

    choices = [*PROBLEMS, TWO_LINES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", help=f"of {', '.join(choices)}; by default, all")
    budgets = parser.add_mutually_exclusive_group()
    budgets.add_argument("--minutes", type=float, default=1, help="for each run of the default")
    budgets.add_argument(
        "--updates", type=int, help=f"for each run; {TWO_LINES_UPDATES} for {TWO_LINES} if unset"
    )
    parser.add_argument("--seeds", type=int, default=1, help="the number of runs of each problem")
    args = parser.parse_args()
    if unknown := set(args.problems) - set(choices):
        parser.error(f"there is no problem {unknown.pop()!r}")
    if args.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {args.seeds}")
    names, seeds = args.problems or choices, range(args.seeds)
    budget = {"minutes": args.minutes} if args.updates is None else {"updates": args.updates}

    def format_cell(value: float, is_within_limit: bool) -> str:
        return f"{value:.3f}" + ("" if is_within_limit else " FAILED")

    error_rows, variance_rows = [], []
    for name in filter(PROBLEMS.__contains__, names):
        runs = [measure_default(PROBLEMS[name], seed, **budget) for seed in seeds]
        for measure, limit in PROBLEMS[name].limits.items():
            errors = (np.max([run[steps][measure] for run in runs]) for steps in STEP_COUNTS)
            error_rows.append([name, measure, f"{limit:g}", *(format_cell(e, e <= limit) for e in errors)])
    if error_rows:
        header = ["problem", "error", "limit", *map(str, STEP_COUNTS)]
        print_table(f"The default's largest error over {args.seeds} seeds, by steps", header, error_rows)
    if TWO_LINES in names:
        for seed in seeds:
            variances = measure_two_lines(seed, args.updates or TWO_LINES_UPDATES).values()
            cells = (format_cell(variance, abs(variance - 1) <= TWO_LINES_LIMIT) for variance in variances)
            variance_rows.append([str(seed), f"1 ± {TWO_LINES_LIMIT}", *cells])
        header = ["seed", "limit", *map(str, TWO_LINES_STEP_COUNTS)]
        print_table("The two lines on a standard normal: variance, by steps", header, variance_rows)
    sys.exit(any(cell.endswith("FAILED") for row in error_rows + variance_rows for cell in row))


if __name__ == "__main__":
    main()
