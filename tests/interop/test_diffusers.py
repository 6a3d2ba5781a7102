import pytest
import torch
from torch.testing import assert_close

from isofm import Convention, guided, sample

diffusers = pytest.importorskip("diffusers")

SD3 = Convention(noise_at=1, time_scale=1000)


@pytest.fixture
def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    net = diffusers.UNet2DModel(8, 1, 1, block_out_channels=[16], norm_num_groups=4, dropout=0.3, **blocks)
    return net, lambda x, t, y: net(x, t).sample, torch.zeros(2)


@pytest.fixture
def sd3():
    def velocity(x, t, prompt):
        return net(x, encoder_hidden_states=prompt[0], pooled_projections=prompt[1], timestep=t).sample

    widths = {"joint_attention_dim": 6, "pooled_projection_dim": 5, "caption_projection_dim": 16}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8}
    net = diffusers.SD3Transformer2DModel(8, in_channels=1, out_channels=1, num_layers=2, **widths, **heads)
    return net, velocity, (torch.randn(2, 3, 6), torch.randn(2, 5))


@pytest.fixture
def dit():
    """A DiT that drops labels at random inside its forward pass."""
    net = diffusers.DiTTransformer2DModel(
        2, 8, in_channels=1, num_layers=1, sample_size=8, num_embeds_ada_norm=3
    )
    net.transformer_blocks[0].norm1.emb.class_embedder.dropout_prob = 0.5
    return net, lambda x, t, y: net(x, t, y).sample, torch.arange(2)


def sample_with_scheduler(velocity, x, steps):
    """Run the sampling loop of a diffusers pipeline, and return its samples and time grid."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(steps)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(velocity(x, t.expand(len(x))), t, x).prev_sample
    return x, 1000 * scheduler.sigmas


@pytest.mark.parametrize("model", ["unet", "sd3", "dit"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_penalty_matches_reference(request, model, checkpointed, check_penalty):
    net, velocity, condition = request.getfixturevalue(model)
    if checkpointed:
        net.enable_gradient_checkpointing()
    x, timestep = torch.randn(2, 1, 8, 8), torch.tensor([1000, 500])
    check_penalty(net, velocity, x, timestep, -250, condition, time_scale=1000, convention=SD3)


@pytest.mark.parametrize("model", ["unet", "sd3"])
def test_samples_match_diffusers_scheduler(request, model):
    net, velocity, condition = request.getfixturevalue(model)
    net.eval()
    noise = torch.randn(2, 1, 8, 8)
    expected, times = sample_with_scheduler(lambda x, t: velocity(x, t, condition), noise, 4)
    assert_close(sample(velocity, noise, times=times, condition=condition, convention=SD3), expected)


def test_guidance_matches_diffusers_pipeline(sd3):
    def apply_pipeline_guidance(x, t):
        v_null = velocity(x, t, [part.repeat_interleave(2, 0) for part in negative])
        return v_null + 4.5 * (velocity(x, t, prompt) - v_null)

    _, velocity, prompt = sd3
    noise, negative = torch.randn(2, 1, 8, 8), (torch.randn(1, 3, 6), torch.randn(1, 5))
    expected, times = sample_with_scheduler(apply_pipeline_guidance, noise, 3)
    actual = sample(
        guided(velocity, 4.5, null=negative), noise, times=times, condition=prompt, convention=SD3
    )
    assert_close(actual, expected, atol=1e-4, rtol=0)
