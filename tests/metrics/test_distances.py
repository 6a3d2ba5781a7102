import math
from itertools import permutations

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from isofm.metrics import distances
from isofm.metrics.distances import Moments
from isofm.utils.errors import IsofmError


def test_frechet_approaches_the_closed_form_for_gaussians():
    std = torch.tensor([0.5, 1.0, 3.0])
    rotation = torch.linalg.qr(torch.randn(3, 3)).Q
    a, b = torch.randn(100_000, 3), (torch.randn(100_000, 3) * std) @ rotation + 1
    assert distances.frechet(a, b) == pytest.approx(3 + float((std - 1).square().sum()), rel=0.02)


def test_frechet_equals_the_matrix_square_root_formula():
    a, b = (torch.randn(60, 8).double() @ torch.randn(8, 8).double() for _ in range(2))
    cov_a, cov_b = np.cov(a.numpy().T), np.cov(b.numpy().T)
    trace_term = np.trace(cov_a + cov_b - 2 * scipy.linalg.sqrtm(cov_a @ cov_b).real)
    assert distances.frechet(a, b) == pytest.approx(
        float((a.mean(0) - b.mean(0)).square().sum()) + trace_term
    )


@given(st.integers(1, 6), st.integers(1, 40), st.sampled_from([1e-6, 1.0, 1e6]))
def test_frechet_of_a_rank_deficient_set_and_its_shift_is_the_shift(count, size, scale):
    a = torch.randn(count, size, dtype=torch.float64) * scale
    assert 0 <= distances.frechet(a, a) <= 1e-9 * scale**2
    assert distances.frechet(a, a + scale) == pytest.approx(size * scale**2, rel=1e-6)


@given(st.integers(1, 49))
def test_merged_moments_are_accurate_far_from_the_origin(split_index):
    x = torch.randn(50, 4, dtype=torch.float64) + 1e8
    mean, cov = (Moments.from_points(x[:split_index]) + Moments.from_points(x[split_index:])).gaussian
    np.testing.assert_allclose(mean, x.numpy().mean(0))
    np.testing.assert_allclose(cov, np.cov(x.numpy().T), atol=1e-6)


def test_kid_equals_the_sum_over_pairs(monkeypatch):
    monkeypatch.setattr(distances, "BLOCK_SIZE", 4)
    a, b = np.random.default_rng(0).normal(size=(2, 9, 5))
    b = b[:7] + 1

    def compute_mean_kernel(xs, ys):
        pairs = [(x, y) for i, x in enumerate(xs) for j, y in enumerate(ys) if xs is not ys or i != j]
        return np.mean([(x @ y / 5 + 1) ** 3 for x, y in pairs])

    expected = compute_mean_kernel(a, a) + compute_mean_kernel(b, b) - 2 * compute_mean_kernel(a, b)
    assert distances.kid(torch.tensor(a), torch.tensor(b)) == pytest.approx(expected)


def test_dropped_mode_lowers_recall_and_spurious_mode_lowers_precision():
    unimodal, bimodal = torch.randn(600, 2), torch.randn(600, 2)
    bimodal[:300] += 50
    precision, recall = distances.precision_recall(unimodal, bimodal)
    assert precision > 0.9 and recall == pytest.approx(0.48, abs=0.03)
    assert distances.precision_recall(bimodal, unimodal) == (recall, precision)


def test_precision_matches_a_worked_example():
    references = torch.tensor([[0.0], [1], [2], [3], [4]])  # the outer balls have radius 3
    assert distances.precision_recall(torch.tensor([[-3.1], [-2.9], [6.9], [7.1]]), references)[0] == 0.5


def test_wasserstein_is_the_minimum_over_all_matchings():
    a, b = torch.randn(2, 6, 3).double()
    expected = min(float((a - b[list(order)]).norm(dim=1).mean()) for order in permutations(range(6)))
    assert distances.wasserstein(a, b) == pytest.approx(expected)


def test_blockwise_wasserstein_is_not_biased_by_sorted_rows():
    a, b = torch.randn(1000, 1).sort(0).values, torch.randn(400, 1) + 5
    assert distances.wasserstein(a, b, points=100) == pytest.approx(5, abs=0.2)
    assert distances.wasserstein(a, a, points=100) == pytest.approx(0, abs=1e-6)


def test_one_dimension_agrees_with_scipy():
    a, b = torch.randn(600), torch.rand(600)
    assert distances.wasserstein(a, b) == pytest.approx(scipy.stats.wasserstein_distance(a, b))
    expected = scipy.stats.energy_distance(a, b[:100]) ** 2
    assert distances.energy_distance(a, b[:100]) == pytest.approx(expected)


@pytest.mark.parametrize("draws", [2, 16])
def test_energy_score_of_the_true_gaussian_is_one_over_root_pi_at_any_number_of_draws(draws):
    center = 10 * torch.randn(4000, 1)
    score = distances.energy_score(
        center[:, None] + torch.randn(4000, draws, 1), center + torch.randn(4000, 1)
    )
    assert score == pytest.approx(1 / math.sqrt(math.pi), rel=0.05)


def test_energy_score_rejects_forecasts_without_a_draw_axis():
    with pytest.raises(IsofmError, match=r"\(5, 3\) and \(5, 3\)"):
        distances.energy_score(torch.zeros(5, 3), torch.zeros(5, 3))
