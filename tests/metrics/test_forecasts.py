import math

import pytest
import scipy.stats
import torch

from isofm.metrics.forecasts import DRAW_COUNT, compute_forecast_metrics, measure_forecast


def score_normal_forecasts(deviation):
    """Forecasts N(m, deviation^2) of outcomes N(m, 1), with a different m for each value."""
    means = 10 * torch.randn(20, 2000)
    draws = means[:, None] + deviation * torch.randn(20, DRAW_COUNT, 2000)
    return compute_forecast_metrics(map(measure_forecast, draws, means + torch.randn_like(means)))


def test_a_calibrated_forecast_has_nominal_coverage_and_unit_spread():
    expected = {"crps": 1 / math.sqrt(math.pi), "coverage_90": 0.9, "coverage_50": 0.5, "spread": 1}
    assert score_normal_forecasts(1) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("deviation", [0, 0.5, 2])
def test_a_miscalibrated_forecast_matches_the_closed_forms(deviation):
    def compute_inside_probability(outcome):
        below = scipy.stats.norm.cdf(outcome / (deviation + 1e-12))
        return 1 - below**DRAW_COUNT - (1 - below) ** DRAW_COUNT

    expected = {
        "crps": math.sqrt(2 * (1 + deviation**2) / math.pi) - deviation / math.sqrt(math.pi),
        "coverage_90": scipy.stats.norm.expect(compute_inside_probability),
        "spread": deviation * math.sqrt((DRAW_COUNT + 1) / (DRAW_COUNT + deviation**2)),
    }
    metrics = score_normal_forecasts(deviation)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.02)
