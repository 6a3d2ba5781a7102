import pytest
import torch
from torch.testing import assert_close

from isofm import couple, sample, straightness

unet = pytest.importorskip("torchcfm.models.unet")
transport = pytest.importorskip("torchcfm.optimal_transport")
torchdiffeq = pytest.importorskip("torchdiffeq")


@pytest.fixture
def net(perturb_weights):
    size = {"num_channels": 32, "num_res_blocks": 1, "channel_mult": (1,), "attention_resolutions": "8"}
    return perturb_weights(unet.UNetModel(dim=(1, 8, 8), class_cond=True, num_classes=3, dropout=0.3, **size))


def test_penalty_matches_reference_with_dropout_and_checkpointing(net, check_penalty):
    x, t, y = torch.randn(3, 1, 8, 8), torch.rand(3) / 2, torch.arange(3)
    check_penalty(net, lambda x, t, y: net(t, x, y), x, t, 0.25, y)


def test_samples_and_step_errors_match_torchdiffeq(net):
    def velocity(x, t, y):
        return net(t, x, y)

    def solve_with_torchdiffeq(steps, method):
        return torchdiffeq.odeint(
            lambda t, x: net(t, x, y), noise, torch.linspace(0, 1, steps + 1), method=method
        )

    noise, y = torch.randn(3, 1, 8, 8), torch.arange(3)
    with torch.no_grad():
        net.eval()
        coarse, fine = solve_with_torchdiffeq(2, "euler")[-1], solve_with_torchdiffeq(4, "midpoint")[-1]
    assert_close(sample(velocity, noise, 2, condition=y), coarse)
    error = (coarse - fine).flatten(1).norm(dim=1).mean() / (fine - noise).flatten(1).norm(dim=1).mean()
    result = straightness(velocity, noise, condition=y, fine_steps=4)
    assert result.step_errors[2] == pytest.approx(float(error), rel=1e-3)


def test_coupling_matches_exact_transport_plan():
    x0, x1 = torch.randn(2, 128, 3, 4, 4)
    plan = transport.OTPlanSampler("exact").get_map(x0, x1)
    assert torch.equal(couple(x0, x1), x0[plan.argmax(0)])
