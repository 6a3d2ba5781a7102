import pytest
import torch
from torch import nn
from torch.testing import assert_close

from isofm import guided, sample, trajectory

solvers = pytest.importorskip("flow_matching.solver")
paths = pytest.importorskip("flow_matching.path")
utils = pytest.importorskip("flow_matching.utils")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 2))

    def forward(self, x, t, condition=0):
        return self.layers(x + 3 * t.reshape(-1, 1) + condition)


@pytest.mark.parametrize(
    ("solver", "reference_method"), [("euler", "euler"), ("midpoint", "midpoint"), ("heun", "heun2")]
)
def test_trajectories_match_ode_solver(solver, reference_method):
    model, noise, times = utils.ModelWrapper(Net()).eval(), torch.randn(5, 2), torch.tensor([0, 0.1, 0.6, 1])
    path = solvers.ODESolver(model).sample(
        noise, None, reference_method, time_grid=times, return_intermediates=True
    )
    assert_close(trajectory(model, noise, solver=solver, times=times), path)


def test_ode_solver_accepts_guided_velocity():
    velocity, noise, condition = guided(Net().eval(), 2.0, null=0), torch.randn(5, 2), torch.randn(5, 2)
    expected = solvers.ODESolver(velocity).sample(noise, 0.25, condition=condition)
    assert_close(sample(velocity, noise, 4, condition=condition), expected)


def test_penalty_matches_reference_on_model_wrapper(check_penalty):
    model, point = (
        utils.ModelWrapper(Net()),
        paths.CondOTProbPath().sample(*torch.randn(2, 8, 2), torch.rand(8) / 2),
    )
    check_penalty(model, model, point.x_t, point.t, 0.25)
