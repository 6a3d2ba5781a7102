"""Condition images, from training to sampling and export."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import isofm
from isofm.cli import main
from isofm.nets.image_conditions import ImageEmbedding

RNG = np.random.default_rng(0)
MASKS = RNG.integers(2, size=(256, 4, 4, 1), dtype=np.uint8) * 255
ENLARGED = MASKS.repeat(2, 1).repeat(2, 2)


@pytest.fixture(scope="module")
def enlarger(tmp_path_factory):
    run = tmp_path_factory.mktemp("enlarger")
    data = {"images": ENLARGED, "condition_images": MASKS}
    isofm.train(data, run, net="unet-tiny", updates=120, batch_size=16, post_training=0, flips=True)
    return run


@pytest.fixture(scope="module")
def counter():
    """A vector model whose example is the number of white pixels in its condition."""
    data = {"data": (MASKS > 0).sum((1, 2)).astype(np.float32), "condition_images": {"camera": ENLARGED}}
    return isofm.train(data, net="mlp-tiny", updates=300, batch_size=32, post_training=0.1)


def test_samples_follow_their_condition_image_when_training_flips_both(enlarger):
    samples = isofm.load(enlarger).sample(32, condition=MASKS[:16], steps=4, seed=0)
    assert ((samples > 127) == (ENLARGED[:16].repeat(2, 0) > 127)).mean() > 0.95


def test_the_command_line_draws_one_sample_for_each_condition_file(enlarger, tmp_path):
    (tmp_path / "masks").mkdir()
    for index, mask in enumerate(MASKS[:3]):
        Image.fromarray(mask[..., 0]).save(tmp_path / "masks" / f"{index}.png")
    main(
        ["sample", str(enlarger), "--condition", str(tmp_path / "masks"), "--out", str(tmp_path / "out.npz")]
    )
    expected = isofm.load(enlarger).sample(3, condition=MASKS[:3], seed=0)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["images"], expected)


def test_a_vector_model_embeds_its_image_once_for_all_steps(counter, monkeypatch):
    calls, forward = [], ImageEmbedding.forward
    monkeypatch.setattr(ImageEmbedding, "forward", lambda *inputs: calls.append(1) or forward(*inputs))
    samples = counter.sample(64, condition={"camera": ENLARGED[:64]}, steps=16, seed=0)
    assert len(calls) == 1
    assert np.corrcoef(samples[:, 0], (MASKS[:64] > 0).sum((1, 2, 3)))[0, 1] > 0.9


def test_the_export_takes_the_image_in_its_own_dtype(counter, tmp_path):
    counter.export(tmp_path / "model.onnx")
    noise = RNG.normal(size=(5, 1)).astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(None, {"noise": noise, "image_0": ENLARGED[:5]})
    np.testing.assert_allclose(exported, counter.sample(5, condition=ENLARGED[:5], noise=noise), atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs the condition 'camera'"),
        ({"condition": {"mask": ENLARGED[:1]}}, "needs the condition 'camera'"),
        ({"condition": ENLARGED[:3]}, "3 condition images for 4 samples"),
        ({"condition": ENLARGED[:1], "prompt": "a door"}, "without captions"),
        ({"condition": ENLARGED[:1], "noise": np.zeros((3, 1))}, r"shape \(4, 1\)"),
    ],
)
def test_invalid_inputs_are_named(counter, arguments, message):
    with pytest.raises(isofm.IsofmError, match=message):
        counter.sample(4, **arguments)
