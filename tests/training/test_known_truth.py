"""At default settings, the student and the flow both reproduce distributions whose statistics are known."""

import numpy as np
import pytest
import torch
from known_truth import PROBLEMS, ROW_COUNT
from torch import nn

import isofm
from isofm.nets import Architecture, Network, build
from isofm.training.lr_scheduler import Schedule
from isofm.training.optimizer import OptimizerSettings
from isofm.training.state import TrainState

UPDATES = {
    "conditional-std": 1000,
    "conditional-modes": 4000,
    "correlated-gaussian": 2000,
    "wrapped-angle": 1500,
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_errors_are_within_their_limits_at_1_and_32_steps(name):
    problem = PROBLEMS[name]
    data = problem.draw_data(np.random.default_rng(0), ROW_COUNT)
    generator = isofm.train(data, updates=UPDATES[name], device="cpu")
    assert (generator.nfe(), generator.nfe(32)) == (1, 32)

    def measure_errors(steps):
        return problem.measure_errors(
            lambda count, condition: generator.sample(count, steps=steps, condition=condition, seed=0)
        )

    errors = {steps: measure_errors(steps) for steps in (1, 32)}
    for measured in errors.values():
        assert all(measured[measure] <= limit for measure, limit in problem.limits.items()), errors


class RawTimeMLP(Network):
    """It concatenates t to x, with no time embedding."""

    def __init__(self):
        super().__init__()
        hidden = [layer for width in (3, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 2))

    def forward(self, x, t):
        return self.layers(torch.cat([x, t[:, None]], 1))


@pytest.mark.parametrize(
    "create_net",
    [
        pytest.param(lambda: build(Architecture.named("mlp-tiny", (2,))), id="time-embedding"),
        pytest.param(
            RawTimeMLP,
            id="raw-time",
            marks=pytest.mark.xfail(
                reason="without a time embedding, few steps give the variance of plain flow matching",
                raises=AssertionError,
                strict=True,
            ),
        ),
    ],
)
def test_the_automatic_penalty_preserves_the_variance_of_a_gaussian_at_few_and_many_steps(create_net):
    state, updates = TrainState(create_net(), OptimizerSettings.from_config(isofm.Config())), 1500
    schedule = Schedule()
    for update in range(updates):
        (x0, x1), t = torch.randn(2, 256, 2), torch.randn(256).sigmoid()
        v, penalty = isofm.isokinetic(state.net, x0.lerp(x1, t[:, None]), t)
        ((v - (x1 - x0)).square().mean() + penalty).backward()
        scalars = schedule.get_lr_multiplier(update, update / updates), 1 - schedule.get_ema_decay(update)
        state.apply_gradients(*torch.tensor(scalars))

    noise = torch.randn(2000, 2)
    ratios = {
        steps: float(isofm.sample(state.ema.net, noise, steps).var() / noise.var()) for steps in (2, 4, 128)
    }
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.25)
