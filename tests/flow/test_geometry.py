import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from isofm import straightness, trajectory
from isofm.flow.geometry import Straightness


def test_acceleration_matches_forward_mode_derivatives(mixture):
    noise = torch.randn(64, 2).double()
    result, path = straightness(mixture, noise), trajectory(mixture, noise, 128, solver="heun")[4:-1:4]
    exact = [
        mixture.compute_acceleration(x, t.expand(64))
        for x, t in zip(path, result.times.double(), strict=True)
    ]
    assert_close(result.acceleration, torch.stack(exact).norm(dim=2).mean(1), rtol=0.01, atol=0)


def test_circle_has_inverse_radius_curvature_and_constant_speed():
    result = straightness(lambda x, t: 2 * torch.stack([-x[:, 1], x[:, 0]], 1), torch.tensor([[3.0, 4.0]]))
    assert_close(result.curvature, torch.full((31,), 1 / 5), rtol=0.01, atol=0)
    assert result.speed_variation < 1e-3


def test_uniform_acceleration_matches_closed_form():
    result = straightness(lambda x, t: t[:, None].expand_as(x), torch.zeros(3, 2))
    assert result.step_errors == pytest.approx({steps: 1 / steps for steps in (1, 2, 4, 8, 16, 32)})
    assert result.speed_variation == pytest.approx(3**-0.5, rel=1e-3)
    assert [result.steps_needed(tolerance) for tolerance in (2, 0.2, 0.01)] == [1, 8, None]


def test_steps_needed_requires_all_larger_counts_within_tolerance():
    empty = torch.empty(0)
    assert Straightness(empty, empty, empty, 0, {1: 0.0, 2: torch.nan, 4: 0.01}).steps_needed(0.05) == 4


def test_conventions_agree(mixture, converted_mixture):
    velocity, convention, to_model_time = converted_mixture
    noise = torch.randn(8, 2).double()
    expected = straightness(mixture, noise, fine_steps=8)
    actual = straightness(velocity, noise, convention=convention, fine_steps=8)
    assert_close((actual.times, actual.curvature), (to_model_time(expected.times), expected.curvature))
    assert actual.step_errors == pytest.approx(expected.step_errors)


def test_bfloat16_rounding_error_is_within_documented_bound():
    noise = torch.randn(64, 16)
    result = straightness(lambda x, t: (x / (1 + t[:, None])).bfloat16(), noise.bfloat16())
    assert result.acceleration.mean() < 0.12 * noise.norm(dim=1).mean()
    assert result.steps_needed(0.01) == 1


def test_bfloat16_fused_attention_matches_float32():
    def velocity(x, t, y):
        return layer(x + (t[:, None, None] * y).to(x.dtype))

    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    noise, y = torch.randn(4, 6, 16), 4 * torch.randn(4, 1, 16)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        float32_result = straightness(velocity, noise, condition=y)
        layer.bfloat16()
        bfloat16_result = straightness(velocity, noise.bfloat16(), condition=y)
    assert_close(bfloat16_result.acceleration.mean(), float32_result.acceleration.mean(), rtol=0.1, atol=0)
    assert bfloat16_result.step_errors[2] == pytest.approx(float32_result.step_errors[2], rel=0.05)
