import pytest
import torch
from torch.testing import assert_close

from isofm import IsofmError, endpoint_loss, sample


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_value_and_gradient_match_the_closed_form_through_all_steps(steps):
    """K Euler steps of v = a x + y t give g^K x + y sum_k (k / K^2) g^(K - 1 - k), with g = 1 + a / K."""
    a = torch.tensor(-0.7, dtype=torch.float64, requires_grad=True)
    noise, endpoints, y = torch.randn(3, 6, 4, dtype=torch.float64)
    g = 1 + a / steps
    exact = g**steps * noise + y * sum(k / steps**2 * g ** (steps - 1 - k) for k in range(steps))
    expected = (exact - endpoints).square().mean()

    actual = endpoint_loss(lambda x, t, y: a * x + y * t[:, None], noise, endpoints, steps, condition=y)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, a), torch.autograd.grad(expected, a))


def test_loss_is_zero_at_the_samples_of_the_student_in_every_convention(mixture, converted_mixture):
    velocity, convention, _ = converted_mixture
    noise = torch.randn(8, 2).double()
    endpoints = sample(mixture, noise, 3)
    assert endpoint_loss(velocity, noise, endpoints, 3, convention=convention) < 1e-20
    assert endpoint_loss(velocity, noise, endpoints, 2, convention=convention) > 1e-3


@pytest.mark.parametrize(
    ("shape", "steps", "message"), [((4, 1), 1, r"\(4, 2\); got \(4, 1\)"), ((4, 2), 0, "at least 1")]
)
def test_invalid_arguments_raise_descriptive_errors(shape, steps, message):
    with pytest.raises(IsofmError, match=message):
        endpoint_loss(lambda x, t: x, torch.ones(4, 2), torch.ones(shape), steps)
