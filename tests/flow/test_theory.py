"""The paper's propositions, on a Gaussian mixture whose true field has a closed form."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from isofm import isokinetic, sample, straightness, trajectory


def fit_log_log_slope(steps, errors):
    return np.polyfit(np.log(steps), np.log(errors), 1)[0]


def integrate_reference_path(field, x, start, end):
    times = torch.linspace(start, end, 65, dtype=torch.float64)
    return trajectory(field, x, times=times, solver="midpoint"), times[:, None].expand(-1, len(x))


@pytest.fixture
def x():
    return torch.randn(32, 2, dtype=torch.float64)


def test_field_transports_noise_to_mixture(mixture):
    samples = sample(mixture, torch.randn(4000, 2).double(), 16, solver="midpoint")
    covariance = mixture.means.T.cov(correction=0) + mixture.std**2 * torch.eye(2)
    assert_close((samples.mean(0), samples.T.cov()), (mixture.means.mean(0), covariance), atol=0.06, rtol=0)


@pytest.mark.parametrize(("start", "h", "tightness"), [(0, 1, 0.3), (0.25, 0.5, 0.3), (0.5, 0.02, 0.95)])
def test_euler_error_is_bounded_by_half_h_squared_times_acceleration(mixture, x, start, h, tightness):
    """Proposition C.2."""
    path, times = integrate_reference_path(mixture, x, start, start + h)
    largest = (
        mixture.compute_acceleration(path.flatten(0, 1), times.flatten()).norm(dim=1).view(65, -1).amax(0)
    )
    error = (sample(mixture, x, times=[start, start + h]) - path[-1]).norm(dim=1)
    assert tightness < (error / (h**2 / 2 * largest)).max() <= 1


def test_the_penalty_converges_to_the_squared_acceleration_at_first_order(mixture, x):
    """Proposition C.6."""
    t, steps, errors = torch.rand(32).double() * 0.9, [2**-6, 2**-8, 2**-10], []
    for eps in steps:
        _, penalty = isokinetic(
            mixture, x, t, strength=eps**-2, squared=True, lookahead=eps, reduction="none"
        )
        errors.append(float((penalty - mixture.compute_acceleration(x, t).square().mean(1)).abs().mean()))
    assert fit_log_log_slope(steps, errors) == pytest.approx(1, abs=0.05)


def test_velocity_exceeds_mean_velocity_by_half_the_jump_times_the_acceleration(mixture, x):
    """Proposition B.2: the residual is second order."""
    jumps, residuals = [0.08, 0.04, 0.02], []
    for h in jumps:
        path, times = integrate_reference_path(mixture, x, 0.3, 0.3 + h)
        discrepancy = mixture(path[-1], times[-1]) - (path[-1] - x) / h
        residuals.append(
            float((discrepancy - h / 2 * mixture.compute_acceleration(path[-1], times[-1])).norm())
        )
    assert fit_log_log_slope(jumps, residuals) == pytest.approx(2, abs=0.15)


def test_zero_acceleration_means_straight_paths_that_one_step_solves(gaussian, x):
    """Lemma C.7, for the field of optimal transport to a Gaussian, which varies in both x and t."""

    def evaluate_transport_field(x, t):
        start = (x - t[:, None] * gaussian.means) / (1 + t[:, None] * (gaussian.std - 1))
        return gaussian.means + (gaussian.std - 1) * start

    result, (path, times) = (
        straightness(evaluate_transport_field, x),
        integrate_reference_path(evaluate_transport_field, x, 0, 1),
    )
    assert result.acceleration.max() < 1e-10
    assert result.steps_needed(1e-10) == 1
    assert_close(path, x.lerp(gaussian.means + gaussian.std * x, times[..., None]))
    assert straightness(gaussian, x).steps_needed(0.05) > 1  # the same marginals, independently coupled


def test_acceleration_is_the_divergence_of_the_reynolds_stress(mixture, x):
    """Theorem D.3: Dv/Dt = -div(p Sigma) / p, with Sigma the covariance of x1 - x0 given x."""

    def compute_stress(x):
        density, velocities, component_variance = mixture.compute_components(x, t)
        deviations = velocities - mixture(x, t)[:, None]
        covariances = deviations[..., None] * deviations[..., None, :] + component_variance[
            ..., None
        ] * torch.eye(2)
        return (density[..., None, None] * covariances).sum(1)

    t = torch.rand(32).double()
    derivatives = torch.autograd.functional.jacobian(lambda x: compute_stress(x).sum(0), x)  # (i, j, row, k)
    divergence = torch.einsum("ijbj->bi", derivatives)
    assert_close(
        mixture.compute_acceleration(x, t),
        -divergence / mixture.compute_components(x, t)[0].sum(1, keepdim=True),
    )
