import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from isofm import Convention, IsofmError, guided, sample, trajectory
from isofm.flow.sampling import EVALUATIONS_PER_STEP, generate_noise

ORDERS = {"euler": 1, "adams-bashforth": 2, "midpoint": 2, "heun": 2}


def estimate_convergence_order(solve, exact, steps=(16, 32, 64)):
    errors = [float((solve(count) - exact).norm()) for count in steps]
    return -np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.mark.parametrize(("solver", "order"), ORDERS.items())
@pytest.mark.parametrize("power", [1, 2])
def test_solver_converges_at_declared_order_on_any_grid(solver, order, power):
    def solve(steps):
        times = torch.linspace(0, 1, steps + 1, dtype=torch.float64) ** power
        return sample(lambda x, t: x * (1 + t.cos()[:, None]), noise, solver=solver, times=times)

    noise = torch.randn(4, 2).double()
    assert estimate_convergence_order(solve, noise * np.exp(1 + np.sin(1))) == pytest.approx(order, abs=0.1)


def test_adams_bashforth_is_exact_for_a_linear_velocity_after_its_first_step():
    times = [0, 0.1, 0.15, 0.6, 0.65, 1]
    for _ in range(2):  # no velocity carries over from one call to the next
        x = sample(lambda x, t: 2 * t[:, None], torch.zeros(3, 1), solver="adams-bashforth", times=times)
        assert_close(x, torch.full((3, 1), 1 - 0.1**2))


def test_trajectory_matches_closed_form_paths(gaussian):
    noise, t = torch.randn(8, 2).double(), torch.linspace(0, 1, 65).double()[:, None, None]
    path = trajectory(gaussian, noise, 64, solver="heun")
    exact = t * gaussian.means + ((1 - t) ** 2 + (t * gaussian.std) ** 2).sqrt() * noise
    assert_close(path, exact, atol=1e-3, rtol=0)
    assert torch.equal(path[-1], sample(gaussian, noise, 64, solver="heun"))


@pytest.mark.parametrize("solver", ["euler", "adams-bashforth", "midpoint"])
def test_conventions_agree(mixture, converted_mixture, solver):
    velocity, convention, to_model_time = converted_mixture
    noise, times = torch.randn(8, 2).double(), torch.tensor([0, 0.2, 0.7, 1]).double()
    settings = {"solver": solver, "convention": convention}
    assert_close(sample(velocity, noise, 3, **settings), sample(mixture, noise, 3, solver=solver))
    assert_close(
        sample(velocity, noise, times=to_model_time(times), **settings),
        sample(mixture, noise, times=times, solver=solver),
    )


def test_heun_keeps_its_order_in_every_convention(mixture, converted_mixture):
    velocity, convention, _ = converted_mixture
    noise = torch.randn(8, 2).double()
    exact = sample(mixture, noise, 256, solver="midpoint")
    assert (
        estimate_convergence_order(
            lambda steps: sample(velocity, noise, steps, solver="heun", convention=convention), exact
        )
        > 1.8
    )


@pytest.mark.parametrize("solver", ORDERS)
def test_evaluation_count_matches_declaration_with_batched_guidance(solver):
    row_counts = []
    velocity = guided(lambda x, t, y: row_counts.append(len(x)) or x, 2.0, null=0)
    sample(velocity, torch.ones(5, 2), 3, solver=solver, condition=torch.ones(5))
    assert row_counts == [10] * 3 * EVALUATIONS_PER_STEP[solver]


def test_bfloat16_state_accumulates_in_float32():
    x = sample(lambda x, t: torch.full_like(x, 0.25), torch.ones(2, 2, dtype=torch.bfloat16), 256)
    assert_close(x, torch.full((2, 2), 1.25, dtype=torch.bfloat16), rtol=0, atol=0)


@given(
    st.integers(0, 2**64), st.integers(0, 3000), st.integers(0, 50), st.sampled_from([(), (3,), (2, 60, 50)])
)
def test_noise_rows_are_independent_of_batching(seed, start, count, shape):
    prefix_count = min(start, 7)
    superset = generate_noise(seed, start - prefix_count, prefix_count + count + 5, shape)
    assert torch.equal(
        generate_noise(seed, start, count, shape), superset[prefix_count : prefix_count + count]
    )


def test_noise_is_standard_normal_and_distinct_across_seeds():
    noise = torch.cat([generate_noise(seed, 0, 500, (30,)) for seed in (0, 1, 2**32)])
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert len(noise.unique(dim=0)) == 1500


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"steps": 0}, "at least 1"),
        ({"solver": "rk4"}, "euler, adams-bashforth, midpoint, heun"),
        ({"times": [0.0]}, "two or more"),
        ({"times": [1000, 500, 0]}, "convention="),
        ({"times": [0, 1], "convention": Convention(noise_at=1)}, "from noise at 1"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(overrides, message):
    with pytest.raises(IsofmError, match=message):
        sample(lambda x, t: x, torch.ones(2, 2), **overrides)


@pytest.mark.parametrize("overrides", [{"noise_at": 1000}, {"time_scale": -1}, {"predicts": "noise"}])
def test_invalid_convention_is_rejected(overrides):
    with pytest.raises(IsofmError, match=next(iter(overrides))):
        Convention(**overrides)
