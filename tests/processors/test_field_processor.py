import numpy as np
import pytest
import torch
from torch.testing import assert_close

from isofm.conditions import ConditionEncoders
from isofm.data import read
from isofm.processors import create_processor
from isofm.training.api import plan

RNG = np.random.default_rng(0)
PIXELS = RNG.normal(128, 90, (400, 8, 10, 1)).clip(0, 255).astype(np.uint8)
NORMAL = RNG.normal(size=(400, 8, 10, 2))


def fit_processor(examples):
    data = read({"data": examples}, layout="image")
    return create_processor(data.schema).fit(data)


@pytest.mark.parametrize(
    ("examples", "channels"),
    [
        (NORMAL[..., 0].astype(np.float32), 1),
        (NORMAL * [1e-9, 1] + [0, 1e9], 2),
        (NORMAL.transpose(0, 3, 1, 2).astype(np.float32), 2),
        ((2000 + 300 * NORMAL[..., 0]).astype(np.uint16), 1),
        ((300 * NORMAL).astype(np.int16), 2),
    ],
)
def test_every_layout_is_standardized_by_channel_and_decodes_at_full_precision(examples, channels):
    processor = fit_processor(examples)
    x = processor.encode(torch.tensor(examples))
    assert x.shape[1:] == processor.model_shape == (channels, 8, 10)
    assert_close(
        torch.std_mean(x, (0, 2, 3)), (torch.ones(channels), torch.zeros(channels)), atol=0.01, rtol=0
    )
    decoded = processor.decode(x).numpy()
    assert decoded.dtype == examples.dtype
    assert (np.abs(decoded.astype(float) - examples) <= 1e-5 * examples.std(0)).all()


def test_scaling_keeps_spatial_structure():
    gradient = np.linspace(-3, 3, 10)
    examples = NORMAL[..., 0] + gradient
    x = fit_processor(examples).encode(torch.tensor(examples))
    np.testing.assert_allclose(x.mean((0, 1, 2)) * examples.std(), gradient, atol=0.1)


@pytest.mark.parametrize("peak", [1, 255])
def test_bounded_floats_are_encoded_and_clamped_as_pixels(peak):
    floats = PIXELS * np.float32(peak) / 255
    processor = fit_processor(floats)
    expected = create_processor(read(PIXELS).schema).encode(torch.tensor(PIXELS))
    assert_close(processor.encode(torch.tensor(floats)), expected)
    assert processor.get_bounds().ravel().tolist() == [-1, 1]
    assert processor.decode(100 * torch.randn(4, 1, 8, 10).sign()).unique().tolist() == [0, peak]


def test_an_unbounded_field_is_not_clamped():
    processor, x = (
        fit_processor(NORMAL),
        torch.full((2, 2, 8, 10), 20.0) * torch.tensor([-1, 1])[:, None, None],
    )
    assert_close(x.clamp(*processor.get_bounds()), x)
    assert processor.decode(x)[0, 0, 0].tolist() == pytest.approx([-20, 20], rel=0.02)


def test_saturated_pixels_do_not_shrink_the_others():
    scans = (500 * NORMAL[..., 0] + 500).clip(0).astype(np.uint16)
    scans[:, 0, 0] = 65535
    assert fit_processor(scans).encode(torch.tensor(scans))[..., 1:].std() == pytest.approx(1, abs=0.05)


def test_fine_tuning_on_a_narrower_range_keeps_the_scaling():
    processor, probe = fit_processor(PIXELS / 255), torch.rand(2, 8, 10, 1)
    expected = processor.encode(probe)
    processor.fit(read({"data": PIXELS / 510}, layout="image"))
    assert_close(processor.encode(probe), expected)


def test_fields_get_the_defaults_of_images(monkeypatch):
    monkeypatch.setattr("isofm.training.defaults.supports_bfloat16", lambda device: True)
    config = plan(NORMAL, flips=True, minutes=10, device="cpu")
    assert (config.net, config.clusters, config.precision) == ("unet-s", 2, "float32")
    assert config.post_training_loss == "frechet-offline"  # no pretrained network takes two channels


def test_clusters_separate_fields_in_any_units():
    is_high = np.arange(400) % 2
    data = read({"data": 1e-6 * (NORMAL.transpose(0, 3, 1, 2) + 5 * is_high[:, None, None, None])})
    encoders = ConditionEncoders(data.schema, cluster_count=2)
    encoders.fit(data)
    assert (encoders.extract_values(data)["label"] == is_high).mean() in (0, 1)
