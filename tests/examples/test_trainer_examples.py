"""The examples that call `isofm.train`, at a small size."""

import numpy as np
import pytest
import torch


@pytest.mark.parametrize(("model", "updates", "fraction"), [("isofm", 80, 2), ("torchcfm", 40, 2)])
def test_straightening_lowers_one_step_distance(tmp_path, images_path, run_example, model, updates, fraction):
    pytest.importorskip(model)
    training = ["--model", model, "--updates", updates, "--fraction", fraction]
    options = ["--post-training-loss", "endpoint", "--samples", 32, "--out", tmp_path / "samples"]
    plain, straightened = run_example("straighten.py", images_path, *training, *options)
    assert straightened[1] < 0.8 * plain[1]

    # One Euler step of plain flow matching returns the class mean, which has no variance in brightness.
    def compute_brightness_error(name):
        samples = np.load(tmp_path / f"samples/{model}-{name}-1.npz")["images"]
        assert samples.shape == (32, 8, 8, 1)
        return abs(samples.mean((1, 2, 3)).std() - np.load(images_path)["images"].mean((1, 2, 3)).std())

    assert compute_brightness_error("straightened") < compute_brightness_error("plain")


def test_detection_accuracy_matches_bayes_accuracy(load_example):
    compute_accuracy = load_example("surrogate.py")["compute_detection_accuracy"]
    real, generated = torch.randn(2, 1500, 3)
    assert compute_accuracy(real, generated, 50) == pytest.approx(0.5, abs=0.05)
    # The Bayes accuracy for unit normals whose means differ by 2 is Phi(1).
    assert compute_accuracy(real, generated + torch.tensor([2, 0, 0]), 50) == pytest.approx(0.841, abs=0.04)


def test_surrogate_one_step_samples_are_near_chance_accuracy(tmp_path, run_example):
    pytest.importorskip("pyarrow")
    values = np.random.default_rng(0).normal(size=(1200, 2))
    rows = [f"{a + 3 * (index % 2):.4f},{b:.4f},{'gh'[index % 2]}" for index, (a, b) in enumerate(values)]
    (tmp_path / "events.csv").write_text("\n".join(["length,width,class", *rows]))
    plain, fast = run_example("surrogate.py", tmp_path / "events.csv", "--updates", 200)
    assert plain[1] > fast[1] + 0.1
    assert max(fast[1], plain[32]) < 0.56  # chance is 0.5, with a standard error of 0.035
