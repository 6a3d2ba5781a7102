import numpy as np
import onnxruntime
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image
from torch.testing import assert_close

import isofm
from isofm.data import read
from isofm.processors import VaeConfig, create_processor
from isofm.processors.latents import load_vae
from isofm.training.api import plan
from isofm.utils.pretrained import Pretrained

IMAGES = np.random.default_rng(0).integers(256, size=(8, 16, 12, 3), dtype=np.uint8)
SETTINGS = {"net": "unet-tiny", "updates": 3, "batch_size": 4}


@pytest.fixture(scope="module")
def vae_directory(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("vae")
    AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        norm_num_groups=2,
        mid_block_add_attention=False,
        scaling_factor=3.0,
        shift_factor=0.25,
    ).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("channels", [1, 3])
@torch.no_grad()
def test_latents_are_scaled_as_a_pipeline_scales_them(vae_directory, channels):
    images, vae = IMAGES[..., :channels], AutoencoderKL.from_pretrained(vae_directory)
    with torch.enable_grad():
        processor = isofm.train(images, vae=vae_directory, **SETTINGS).model.processor
    mode = vae.encode(torch.tensor(images).movedim(3, 1).expand(-1, 3, -1, -1) / 127.5 - 1).latent_dist.mode()
    assert_close(processor.encode(torch.tensor(images)), 3 * (mode - 0.25), atol=1e-4, rtol=0)
    decoded = 127.5 * (vae.decode(mode).sample.movedim(1, 3) + 1)
    expected = (decoded if channels == 3 else decoded.mean(3, keepdim=True)).clamp(0, 255)
    assert_close(processor.decode(3 * (mode - 0.25)).float(), expected, atol=0.51, rtol=0)


def test_a_second_run_encodes_only_if_the_images_changed(vae_directory, tmp_path, monkeypatch):
    encoded, encode = [], AutoencoderKL.encode
    monkeypatch.setattr(AutoencoderKL, "encode", lambda vae, x: encoded.extend(x) or encode(vae, x))
    (photos := tmp_path / "photos").mkdir()
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(photos / f"{index}.png")
    for seed in (0, 1):
        isofm.train(photos, vae=vae_directory, seed=seed, **SETTINGS)
    assert len(encoded) == len(IMAGES)
    Image.fromarray(255 - IMAGES[0]).save(photos / "0.png")
    isofm.train(photos, vae=vae_directory, **SETTINGS)
    assert len(encoded) == 2 * len(IMAGES)


def test_a_loaded_model_and_its_export_give_the_same_pixels(vae_directory, tmp_path):
    data = {"images": IMAGES, "condition_images": IMAGES[..., :1]}
    isofm.train(data, tmp_path / "run", vae=vae_directory, **SETTINGS)
    load_vae.cache_clear()  # as in a new process
    generator, noise = isofm.load(tmp_path / "run"), torch.randn(2, 4, 8, 6).numpy()
    generator.bfloat16 = False
    samples = generator.sample(2, condition=IMAGES[:2, ..., :1], noise=noise)
    generator.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(None, {"noise": noise, "image_0": IMAGES[:2, ..., :1]})
    assert exported.dtype == np.uint8 and exported.shape == (2, 16, 12, 3) and exported.std() > 1
    np.testing.assert_allclose(exported.astype(int), samples, atol=1)


def test_latents_are_post_trained_without_the_pretrained_network(vae_directory):
    assert plan(IMAGES, vae=vae_directory, minutes=10).post_training_loss == "frechet-offline"


@pytest.mark.parametrize(
    ("data", "message"), [(IMAGES[:, :15], "multiples of 2"), (IMAGES / 255, "needs uint8 images")]
)
def test_unsuitable_data_is_rejected(vae_directory, data, message):
    with pytest.raises(isofm.IsofmError, match=message):
        plan(data, vae=vae_directory)


def test_alpha_is_encoded_and_decoded_as_a_gray_image(vae_directory):
    config = VaeConfig.from_pretrained(Pretrained.resolve(str(vae_directory), "config.json"))
    color, alpha = IMAGES[:2], IMAGES[2:4, ..., :1]
    latents, decoded = [], []
    for images in (color, alpha, np.concatenate([color, alpha], axis=-1)):
        processor = create_processor(read(images).schema, config)
        latents.append(processor.encode(torch.tensor(images)))
        assert latents[-1].shape[1:] == processor.model_shape
        decoded.append(processor.decode(latents[-1]))
    torch.testing.assert_close(latents[2], torch.cat(latents[:2], dim=1))
    torch.testing.assert_close(decoded[2], torch.cat(decoded[:2], dim=-1), atol=1, rtol=0)
