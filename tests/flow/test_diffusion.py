"""Diffusion models as velocities, against diffusers' own samplers."""

import diffusers
import pytest
import torch
from torch.testing import assert_close

import isofm
from isofm.flow.diffusion import get_convention, get_state_scale


def predict(x, timesteps):
    return torch.tanh(x.roll(1, 1) + timesteps[:, None] / 500) / 2 + x / 2


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("betas", ["linear", "scaled_linear", "squaredcos_cap_v2"])
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_euler_steps_are_ddim_steps(prediction, betas, clip):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction, beta_schedule=betas, clip_sample=clip)
    scheduler.set_timesteps(10)
    expected = noise = torch.randn(4, 6, dtype=torch.float64)
    for k in scheduler.timesteps:
        output = predict(expected, k.expand(4))
        expected = scheduler.step(output, k, expected, use_clipped_model_output=True).prev_sample

    times = [*get_convention(scheduler).get_times()[scheduler.timesteps].tolist(), 1]
    actual = isofm.sample(
        isofm.as_velocity(predict, scheduler), get_state_scale(times[0]) * noise, times=times
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_schedule_from_betas_equals_the_schedulers():
    scheduler = diffusers.DDPMScheduler()
    assert_close(
        isofm.NoiseSchedule.from_betas(scheduler.betas).get_times(), get_convention(scheduler).get_times(),
        rtol=0, atol=1e-5,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (diffusers.EDMEulerScheduler, "EDMEulerScheduler"),
        (lambda: diffusers.EulerDiscreteScheduler(timestep_type="continuous"), "no discrete betas"),
        (lambda: diffusers.DDIMScheduler(prediction_type="score"), "'score'"),
    ],
)
def test_other_schedulers_are_refused_by_name(scheduler, message):
    with pytest.raises(isofm.IsofmError, match=message):
        isofm.as_velocity(predict, scheduler())


def test_betas_are_not_taken_for_their_products():
    with pytest.raises(isofm.IsofmError, match="decreasing"):
        isofm.NoiseSchedule((0.0001, 0.01, 0.02))
