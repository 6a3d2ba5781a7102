import numpy as np
import pytest

import isofm

RNG = np.random.default_rng(0)
CONDITION = RNG.uniform(-1, 1, (2000, 2))


def train(labels, out=None):
    data = {"data": RNG.normal(size=(len(labels), 1)), "labels": labels, "condition": CONDITION}
    return isofm.train(data, out, net="mlp-tiny", updates=1, batch_size=8, recipe="fm", device="cpu")


def sample_labels(generator, condition, n=400, **options):
    batches = generator.batches(n, condition=condition, seed=0, **options)
    return np.concatenate([batch.labels for batch in batches])


def test_a_saved_model_draws_the_only_class_that_has_the_condition(tmp_path):
    train((CONDITION.prod(1) > 0).astype(int), tmp_path / "run")
    generator = isofm.load(tmp_path / "run/model.safetensors", device="cpu")
    corners = np.tile([[0.5, 0.5], [0.5, -0.5], [-0.5, 0.5], [-0.5, -0.5]], (100, 1))
    assert sample_labels(generator, corners).tolist() == [1, 0, 0, 1] * 100
    assert set(sample_labels(generator, [0.5, 0.5], label=0)) == {0}


def test_labels_have_their_conditional_probability_at_any_batch_size():
    generator = train((RNG.random(2000) < 1 / (1 + np.exp(-3 * CONDITION[:, 0]))).astype(int))
    labels = sample_labels(generator, [0.4, 0])
    assert labels.mean() == pytest.approx(1 / (1 + np.exp(-1.2)), abs=0.07)
    np.testing.assert_array_equal(sample_labels(generator, [0.4, 0], batch_size=37), labels)


def test_labels_independent_of_the_condition_keep_their_proportions():
    generator = train((RNG.random(2000) < 0.2).astype(int))
    for condition in CONDITION[:3]:
        assert sample_labels(generator, condition).mean() == pytest.approx(0.2, abs=0.06)


def test_the_label_follows_a_condition_image():
    labels = np.arange(60) % 2
    cameras = RNG.integers(0, 100, (60, 4, 4, 1), np.uint8) + np.uint8(150 * labels)[:, None, None, None]
    data = {"data": RNG.normal(size=(60, 1)), "labels": labels, "condition_images": {"camera": cameras}}
    generator = isofm.train(data, net="mlp-tiny", updates=1, batch_size=8, recipe="fm", device="cpu")
    np.testing.assert_array_equal(sample_labels(generator, cameras, n=60), labels)
