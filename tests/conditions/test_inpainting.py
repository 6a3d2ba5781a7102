import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import isofm
from isofm.conditions.inpainting import KnownPixels
from isofm.data import read

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(1, 256, (48, 16, 16, 3), dtype=np.uint8)
IS_KNOWN = RNG.random((48, 2, 2, 1)).repeat(8, 1).repeat(8, 2) < 0.6
MASKS = IS_KNOWN * np.uint8(255)
IS_TOP = np.broadcast_to(np.arange(16)[:, None, None] < 8, IS_KNOWN.shape)
SPARSE = IMAGES * (RNG.random(IS_KNOWN.shape) < 0.5)  # half of its pixels equal the fill value, 0


def find_copied_pixels(examples, conditions):
    """Fit on the first 40 examples. Returns the last 8 with the known pixels copied into zeros or ones."""
    data = read({"data": examples, "condition_images": conditions}, layout="image")
    known_pixels, test = KnownPixels(data.schema), data.take(slice(40, None))
    known_pixels.fit(data.take(slice(40)))
    images = {key: torch.tensor(test.condition_images[name]) for key, name in known_pixels.names.items()}
    first, second = (
        known_pixels(torch.tensor(np.full_like(test.examples, v)), images).numpy() for v in (0, 1)
    )
    is_copied = first == second
    np.testing.assert_array_equal(first[is_copied], test.examples[is_copied])
    return data.schema.to_channels_last(is_copied).all(3, keepdims=True)


@pytest.mark.parametrize(
    ("examples", "conditions", "expected"),
    [
        (SPARSE, {"mask": MASKS, "masked": SPARSE * IS_KNOWN}, IS_KNOWN),
        (SPARSE, {"damaged": SPARSE * IS_KNOWN, "holes": ~IS_KNOWN}, IS_KNOWN),
        (SPARSE, {"rgba": np.concatenate([np.where(IS_KNOWN, SPARSE, IMAGES[::-1]), MASKS], 3)}, IS_KNOWN),
        (SPARSE, {"top": SPARSE * IS_TOP}, IS_TOP),
        (IMAGES, {"filled": np.where(IS_KNOWN, IMAGES, np.uint8([0, 255, 0]))}, IS_KNOWN),
        (IMAGES.transpose(0, 3, 1, 2) / 7, {"filled": np.where(IS_KNOWN, IMAGES / 7, -9999)}, IS_KNOWN),
        (IMAGES[..., 0] * np.uint16(257), {"top": IMAGES[..., :1] * np.uint16(257) * IS_TOP}, IS_TOP),
    ],
    ids=["mask", "inverted-mask", "alpha", "region", "fill", "float64-channels-first", "uint16"],
)
def test_exactly_the_known_pixels_are_copied(examples, conditions, expected):
    np.testing.assert_array_equal(find_copied_pixels(examples, conditions), expected[40:])


@pytest.mark.parametrize(
    ("examples", "conditions"),
    [
        (IMAGES, {"noisy": np.where(RNG.random(IS_KNOWN.shape) < 0.98, IMAGES, IMAGES[::-1])}),
        (IMAGES * IS_TOP, {"same_background": IMAGES[::-1] * IS_TOP}),
        (IMAGES, {"mask": MASKS, "other": IMAGES[::-1]}),
    ],
    ids=["denoising", "constant-border", "unrelated-mask"],
)
def test_nothing_is_copied_in_other_tasks(examples, conditions):
    assert not find_copied_pixels(examples, conditions).any()


def test_pixels_that_resizing_blended_with_a_hole_are_generated():
    def resize(images):
        enlarged = (Image.fromarray(image.squeeze()) for image in images.repeat(2, 1).repeat(2, 2))
        return np.stack([image.resize((16, 16), Image.Resampling.LANCZOS) for image in enlarged])

    is_copied = find_copied_pixels(
        resize(IMAGES), {"mask": resize(MASKS), "masked": resize(IMAGES * IS_KNOWN)}
    )
    corners = np.s_[:, ::15, ::15]
    np.testing.assert_array_equal(is_copied[corners], IS_KNOWN[40:][corners])


def test_a_saved_model_and_its_export_return_the_known_pixels(tmp_path):
    fields = IMAGES[..., 0] / np.float32(7)
    conditions = {"mask": MASKS, "masked": fields[..., None] * IS_KNOWN}
    data = {"data": fields, "condition_images": conditions}
    isofm.train(data, tmp_path / "run", net="unet-tiny", updates=2, batch_size=4)
    generator, noise = isofm.load(tmp_path / "run"), RNG.normal(size=(48, 1, 16, 16)).astype(np.float32)
    samples = generator.sample(48, condition=conditions, noise=noise)
    np.testing.assert_array_equal(samples == fields, IS_KNOWN[..., 0])

    generator.export(tmp_path / "model.onnx")
    inputs = {"noise": noise, "image_0": MASKS, "image_1": conditions["masked"]}
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_array_equal(exported == fields, IS_KNOWN[..., 0])
    np.testing.assert_allclose(exported, samples, atol=1e-3)
