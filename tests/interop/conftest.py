import pytest
import torch
from torch.testing import assert_close

from isofm import isokinetic


@pytest.fixture
def perturb_weights():
    """Add noise to every weight of a network, since zero-initialized layers would mask errors."""

    def add_weight_noise(net):
        with torch.no_grad():
            for weight in net.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.05)
        return net

    return add_weight_noise


@pytest.fixture
def check_penalty():
    """Compare the squared penalty and its gradient with two identically seeded forward passes.

    `step` is the lookahead in model time, so it is negative if noise is at t = 1.
    """

    def compare_with_reference(net, velocity, x, t, step, *condition, time_scale=1, **settings):
        def call_with_seed(function, *args, **kwargs):
            torch.manual_seed(5)
            return function(*args, **kwargs)

        def compute_value_and_gradients(penalty):
            net.zero_grad()
            penalty.backward()
            return penalty, [weight.grad for weight in net.parameters() if weight.grad is not None]

        v = call_with_seed(velocity, x, t, *condition)
        v_ahead = call_with_seed(velocity, x + step / time_scale * v, t + step, *condition).detach()
        expected = compute_value_and_gradients((v - v_ahead).square().mean())
        settings |= {"strength": 1, "squared": True, "lookahead": abs(step) / time_scale}
        actual = call_with_seed(isokinetic, velocity, x, t, condition=next(iter(condition), None), **settings)
        assert expected[0] > 1e-4
        assert_close(actual.v, v)
        assert_close(compute_value_and_gradients(actual.penalty), expected, rtol=1e-3, atol=1e-5)

    return compare_with_reference
