"""From N(0, 1) to N(MEAN, STD^2), the flow keeps a point's z-score, so its map has a closed form."""

import pytest
import torch

from isofm import IsofmError
from isofm.flow.flowmap import compute_jump_targets, jump, map_loss, sample_jump_lengths

MEAN, STD = 2.0, 0.5


def compute_marginal_std(t):
    return ((1 - t) ** 2 + (t * STD) ** 2).sqrt()


def evaluate_exact_map(x, t, h):
    t, h = t[:, None], h[:, None]
    # change of std / h
    std_slope = ((1 + STD**2) * (2 * t + h) - 2) / (compute_marginal_std(t + h) + compute_marginal_std(t))
    return MEAN + (x - t * MEAN) / compute_marginal_std(t) * std_slope


def evaluate_exact_velocity(x, t, h=None):
    return evaluate_exact_map(x, t, torch.zeros_like(t))


@pytest.mark.parametrize("grid", [{"steps": 1}, {"steps": 3}, {"times": [0, 0.1, 1]}])
def test_exact_map_gives_exact_samples_on_any_grid(grid):
    noise = torch.randn(16, 2)
    torch.testing.assert_close(jump(evaluate_exact_map, noise, **grid), MEAN + STD * noise)


def test_exact_map_is_fixed_point_of_jump_targets():
    x, t, target = torch.randn(400, 2), torch.rand(400), torch.randn(400, 2)
    h = sample_jump_lengths(t, torch.rand(400))
    targets, is_long = compute_jump_targets(evaluate_exact_map, x, t, h, target, None), h >= 1 / 8
    assert (t + h <= 1 + 1e-6).all() and is_long.sum() > 50
    torch.testing.assert_close(targets[is_long], evaluate_exact_map(x, t, h)[is_long])
    v_start = evaluate_exact_velocity(x, t)  # a jump below 1 / 8 is two Euler steps
    euler, is_short = (
        (v_start + evaluate_exact_velocity(x + h[:, None] / 2 * v_start, t + h / 2)) / 2,
        (h > 0) & ~is_long,
    )
    torch.testing.assert_close(targets[is_short], euler[is_short])
    assert torch.equal(targets[h == 0], target[h == 0])


def test_loss_is_lower_for_exact_map_than_for_instantaneous_velocity():
    x, t = torch.randn(400, 2), torch.rand(400)
    # Not zero: jumps below 1 / 8 have the error of their Euler steps.
    assert map_loss(evaluate_exact_map, x, t, evaluate_exact_velocity(x, t)) < 0.1 * map_loss(
        evaluate_exact_velocity, x, t, evaluate_exact_velocity(x, t)
    )


def test_only_first_pass_updates_buffers():
    class BatchNormMap(torch.nn.BatchNorm1d):
        def forward(self, x, t, h):
            return super().forward(x)

    u, x = BatchNormMap(2), torch.randn(16, 2)
    map_loss(u, x, torch.rand(16), x).backward()
    torch.testing.assert_close(u.running_mean, u.momentum * x.mean(0))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"t": torch.full((4,), 500.0)}, "between 0 and 1"),
        ({"t": 0.5}, "one time per row"),
        ({"target": torch.ones(4, 1)}, "shaped like x"),
        ({"condition": torch.ones(1)}, "one row for each"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(overrides, message):
    with pytest.raises(IsofmError, match=message):
        map_loss(
            evaluate_exact_map,
            **{"x": torch.ones(4, 2), "t": torch.rand(4), "target": torch.ones(4, 2), **overrides},
        )


def test_steps_must_be_integer():
    with pytest.raises(IsofmError, match="must be an integer"):
        jump(evaluate_exact_map, torch.ones(4, 2), 2.5)
