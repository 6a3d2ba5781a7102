"""The examples that have their own training loop, at a small size."""

from argparse import Namespace

import numpy as np
import pytest


@pytest.fixture
def lora_example(load_example):
    pytest.importorskip("diffusers")
    pytest.importorskip("peft")
    return load_example("lora_sd3.py")


def test_own_loop_penalty_and_post_training_lower_few_step_distance(tmp_path, run_example):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "mixture.npz", data=rng.choice([-5, 5], (1500, 2)) + rng.normal(size=(1500, 2)))
    plain, penalized, student = run_example("own_loop.py", tmp_path / "mixture.npz", "--updates", 600)
    assert penalized[1] < 0.8 * plain[1]
    assert penalized[2] < 0.6 * plain[2]
    assert plain[32] < 0.5 * plain[1]
    assert penalized[32] < 1.1 * plain[32]
    assert list(student) == [1]
    assert student[1] < min(0.5 * plain[1], 1.2 * plain[32])


@pytest.mark.usefixtures("lora_example")
def test_lora_penalty_lowers_few_step_distance(images_path, run_example):
    arguments = ["--updates", 120, "--samples", 64, "--batch-size", 32]
    plain, penalized = run_example("lora_sd3.py", images_path, *arguments)
    assert penalized[1] < 0.8 * plain[1]
    assert penalized[2] < 0.9 * plain[2]
    assert plain[32] < 0.5 * plain[1]


def test_saved_lora_reproduces_printed_distance(tmp_path, images_path, lora_example, run_example):
    transformer, scheduler, (latents, embeds, pooled) = lora_example["build_tiny_model"](np.load(images_path))
    transformer.save_pretrained(tmp_path / "sd3/transformer")
    scheduler.save_pretrained(tmp_path / "sd3/scheduler")
    # Identical rows make the distance independent of the example's random test split.
    tensors = [tensor[:1].repeat_interleave(16, 0) for tensor in (latents, embeds, pooled)]
    keys = ["latents", "prompt_embeds", "pooled_prompt_embeds"]
    np.savez(tmp_path / "latents.npz", **dict(zip(keys, tensors, strict=True)))
    paths = [tmp_path / "latents.npz", "--checkpoint", tmp_path / "sd3", "--out", tmp_path / "lora"]
    settings = ["--updates", 10, "--samples", 8, "--batch-size", 8, "--learning-rate", 0.01]
    _, penalized = run_example("lora_sd3.py", *paths, *settings)

    def compute_distance():
        test_tensors, args = [tensor[:8] for tensor in tensors], Namespace(batch_size=8, device="cpu")
        return lora_example["compute_test_distance"](transformer, scheduler, test_tensors, 2, args)

    distance_without_lora = compute_distance()
    transformer.load_lora_adapter(tmp_path / "lora", prefix=None, use_safetensors=True)
    assert compute_distance() == pytest.approx(penalized[2], abs=1e-3)
    assert penalized[2] < distance_without_lora - 0.1


def test_distill_loop_moves_one_step_samples_onto_the_circle(run_example):
    teacher, student = run_example("distill_loop.py")
    assert student[1] < min(0.3 * teacher[1], 0.2)
