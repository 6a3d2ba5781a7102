"""Whether the samples for a condition have the distribution of its outcome: coverage, spread and CRPS."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

DRAW_COUNT = 19  # with the outcome they have 20 ranks, so order statistics bound exact 90% and 50% intervals
INTERVAL_RANKS = {"coverage_90": 1, "coverage_50": 5}


def measure_forecast(draws: Tensor, outcome: Tensor) -> dict[str, float]:
    """The means over one case's values, for `draws`, (DRAW_COUNT, ...), and the observed `outcome`, (...)."""
    draws, outcome = draws.double().sort(0).values.reshape(DRAW_COUNT, -1), outcome.double().flatten()
    # The mean distance between two different draws is a weighted sum of the order statistics.
    weights = 2 * torch.arange(DRAW_COUNT, dtype=torch.float64) - (DRAW_COUNT - 1)
    half_distance = weights @ draws / (DRAW_COUNT * (DRAW_COUNT - 1))
    terms = {
        "crps": (draws - outcome).abs().mean(0) - half_distance,
        "variance": draws.var(0),
        "squared_error": (draws.mean(0) - outcome).square(),
    }
    for name, rank in INTERVAL_RANKS.items():
        terms[name] = ((draws[rank - 1] <= outcome) & (outcome <= draws[-rank])).double()
    return {name: float(values.mean()) for name, values in terms.items()}


def compute_forecast_metrics(cases: Iterable[dict[str, float]]) -> dict[str, float]:
    """Combine results of `measure_forecast`. "spread" is omitted if every forecast's mean is exact."""
    cases = list(cases)
    means = {name: sum(case[name] for case in cases) / len(cases) for name in cases[0]}
    variance, squared_error = means.pop("variance"), means.pop("squared_error")
    if squared_error > 0:  # the mean of the draws has its own sampling error
        means["spread"] = math.sqrt((1 + 1 / DRAW_COUNT) * variance / squared_error)
    return means
