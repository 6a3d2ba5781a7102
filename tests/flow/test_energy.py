import math

import pytest
import torch

from isofm import IsofmError, energy_score


def test_the_score_of_a_normal_forecast_matches_the_closed_form_crps():
    first, second = 2 * torch.randn(2, 200_000, 1)
    z = 0.5  # the target 1, in deviations
    density = math.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    expected = 2 * (z * math.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))
    assert energy_score(first, second, torch.ones_like(first)).item() == pytest.approx(expected, rel=0.01)


def test_minimizing_the_score_recovers_the_conditional_mean_and_deviation():
    slope, deviation = torch.zeros((), requires_grad=True), torch.full((), 0.1, requires_grad=True)
    optimizer = torch.optim.SGD([slope, deviation], 0.1)
    for _ in range(150):
        condition, real_noise, *noises = torch.randn(4, 256, 2, 4)
        samples = (slope * condition + deviation * noise for noise in noises)
        optimizer.zero_grad()
        energy_score(*samples, 3 * condition + 0.5 * real_noise).backward()
        optimizer.step()
    assert (slope.item(), deviation.item()) == pytest.approx((3, 0.5), abs=0.03)


def test_equal_samples_have_a_finite_gradient():
    samples = torch.ones(2, 3, requires_grad=True)
    energy_score(samples, samples, torch.ones(2, 3)).backward()
    assert not samples.grad.any()


def test_shapes_that_would_broadcast_are_rejected():
    with pytest.raises(IsofmError, match=r"one shape.*\(2, 1\)"):
        energy_score(torch.ones(2, 3), torch.ones(2, 3), torch.ones(2, 1))
