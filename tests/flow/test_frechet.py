import numpy as np
import pytest
import torch
from scipy import linalg
from torch.testing import assert_close

from isofm import FeatureMoments, FrechetLoss, IsofmError
from isofm.flow import frechet
from isofm.flow.frechet import normalize_gradient

CLASS_MEANS = torch.tensor([[1.0, -1.0], [-0.5, 2.0]])
MIXING = torch.tensor([[1.0, 0.5], [0.0, 0.7]])


def draw_real(count):
    labels = (torch.rand(count) < 0.3).long()
    return CLASS_MEANS[labels] + torch.randn(count, 2) @ MIXING, labels


def compute_exact_distance(a, b):
    cov_a, cov_b = np.cov(a.T, bias=True), np.cov(b.T, bias=True)
    mean_term = np.square(a.mean(0) - b.mean(0)).sum()
    return mean_term + np.trace(cov_a + cov_b - 2 * linalg.sqrtm(cov_a @ cov_b).real)


@pytest.mark.parametrize("shape", [(60, 4), (60, 5, 4)])
def test_moments_accumulated_in_batches_match_numpy(shape):
    labels = torch.tensor([0] * 45 + [2] * 14 + [3])[torch.randperm(60)]  # class 1 is empty
    features = torch.randn(shape) + 2 * labels.view(-1, *[1] * (len(shape) - 1))
    moments = FeatureMoments(4)
    for batch in zip(features.split(25), labels.split(25), strict=True):
        moments.add(*batch)
    priors, means, covariance = moments.compute_statistics()

    x, y = features.double().numpy().reshape(60, -1, 4), labels.numpy()
    pooled = x.mean(1)
    expected_means = np.stack([np.vstack([pooled[y == c], pooled.mean(0)]).mean(0) for c in range(4)])
    residuals = (x - expected_means[y, None]).reshape(-1, 4)
    np.testing.assert_allclose(priors, np.array([45, 1, 14, 1]) / 60)
    np.testing.assert_allclose(means, expected_means, atol=1e-5)
    np.testing.assert_allclose(covariance, residuals.T @ residuals / len(residuals), atol=1e-4)


@pytest.mark.parametrize("whitening", [0, 0.5, 1])
@pytest.mark.parametrize(("shift", "distortion"), [(0.01, 0), (0, 0.005), (0.01, 0.005)])
def test_loss_matches_the_exact_distance_for_small_perturbations(shift, distortion, whitening, monkeypatch):
    monkeypatch.setattr(frechet, "RIDGE", 0)
    rng = np.random.default_rng(0)
    real = 0.5 + rng.normal(size=(500, 4)) * [0.4, 1, 1.5, 2] @ linalg.qr(rng.normal(size=(4, 4)))[0]
    generated = real + shift * rng.normal(size=4) + distortion * real @ rng.normal(size=(4, 4))
    metric = linalg.fractional_matrix_power(np.cov(real.T, bias=True), -whitening / 2).real
    expected = compute_exact_distance(real @ metric, generated @ metric) / (real @ metric).var(0).sum()

    loss = FrechetLoss(FeatureMoments().add(torch.tensor(real)), horizon=1, whitening=whitening)
    identical_halves = torch.tensor(generated).repeat(2, 1)
    assert loss(identical_halves).item() == pytest.approx(expected, rel=0.03)


def test_class_mean_errors_are_weighted_by_the_priors():
    features, labels = draw_real(20_000)
    loss = FrechetLoss(FeatureMoments(2).add(features, labels), horizon=1)
    shifted = features + 0.05 * labels[:, None]
    expected = labels.float().mean() * 2 * 0.05**2 / MIXING.square().sum()
    assert_close(loss(shifted.repeat(2, 1), labels.repeat(2)), expected, rtol=0.06, atol=0)


def test_sampling_noise_does_not_bias_the_loss():
    loss = FrechetLoss(FeatureMoments(2).add(*draw_real(50_000)), horizon=4)
    values = torch.stack([loss(*draw_real(4)) for _ in range(1000)])
    assert values.mean().abs() < 3 * values.std() / 1000**0.5 < 0.15


@pytest.mark.parametrize("horizon", [4, 32])
def test_descent_at_batch_4_recovers_the_class_means_and_the_covariance(horizon):
    loss = FrechetLoss(FeatureMoments(2).add(*draw_real(50_000)), horizon=horizon)
    means, mixing = torch.zeros(2, 2, requires_grad=True), (0.3 * torch.eye(2)).requires_grad_()
    optimizer, updates = torch.optim.SGD([means, mixing]), 2000
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 0.004 * horizon * (1 - update / updates)
        labels = (torch.rand(4) < 0.3).long()
        optimizer.zero_grad()
        loss(means[labels] + torch.randn(4, 2) @ mixing, labels).backward()
        optimizer.step()
    assert_close(means, CLASS_MEANS, atol=0.15, rtol=0)
    assert_close(mixing.T @ mixing, MIXING.T @ MIXING, atol=0.15, rtol=0)


def test_a_non_finite_batch_leaves_the_running_errors_unchanged():
    loss = FrechetLoss(FeatureMoments(2).add(*draw_real(100)))
    features, labels = draw_real(8)
    loss(features, labels)
    before = {name: tensor.clone() for name, tensor in loss.state_dict().items()}
    features[0, 0] = torch.nan
    assert loss(features, labels).isnan()
    assert_close(loss.state_dict(), before, rtol=0, atol=0)


def test_constant_real_features_give_a_finite_loss():
    loss = FrechetLoss(FeatureMoments().add(torch.ones(10, 3)))
    assert loss(torch.randn(4, 3)).isfinite()


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((1, 2), None, "at least 2 rows, got 1"),
        ((4, 2, 3, 3), None, r"got \(4, 2, 3, 3\)"),
        ((4, 2), torch.zeros(3).long(), r"\(4, 2\) and \(3,\)"),
    ],
)
def test_invalid_inputs_raise_descriptive_errors(shape, labels, message):
    with pytest.raises(IsofmError, match=message):
        FrechetLoss(FeatureMoments().add(torch.randn(10, 2)))(torch.ones(shape), labels)


@pytest.mark.parametrize("scale", [0, 1e-8, 1e8])
@pytest.mark.parametrize("norm", [0.5, torch.tensor(0.5)])
def test_normalize_gradient_keeps_the_value_and_the_direction(scale, norm):
    x, direction = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    y = normalize_gradient(x, norm)
    y.backward(scale * direction)
    assert torch.equal(y, x)
    assert_close(x.grad, (0.5 if scale else 0) * direction / direction.norm())
