import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from isofm import IsofmError
from isofm.conditions.clusters import ClusterEncoder
from isofm.data import read
from isofm.model.generator import load
from isofm.training.api import plan, train
from isofm.utils.tensorfile import read_tensors, write_tensors

RNG = np.random.default_rng(0)
GRAY_LEVELS = np.repeat([30, 220], [300, 100])
IMAGES = (GRAY_LEVELS[:, None, None, None] + RNG.integers(-9, 10, (400, 4, 4, 1))).astype(np.uint8)
SETTINGS = {"net": "unet-tiny", "batch_size": 16, "device": "cpu", "precision": "float32", "post_training": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("clusters") / "run"
    train(IMAGES, out, updates=150, **SETTINGS)
    return out


def get_cluster_counts(generator):
    return generator.model.conditions.label.counts.tolist()


def test_clusters_match_the_modes_of_the_data():
    data, encoder = read(IMAGES), ClusterEncoder(2, channels=1)
    encoder.fit(data)
    labels = encoder.extract_values(data)
    assert len(set(zip(labels, GRAY_LEVELS, strict=True))) == 2
    assert np.bincount(labels).tolist() == encoder.counts.tolist()
    assert sorted(encoder.counts.tolist()) == [100, 300]


def test_more_clusters_than_distinct_images_leaves_some_empty():
    encoder = ClusterEncoder(5, channels=3)
    encoder.fit(read(np.zeros((3, 2, 2, 3), np.uint8)))
    assert sorted(encoder.counts.tolist()) == [0, 0, 0, 0, 3]


@pytest.mark.parametrize(
    ("data", "settings", "clusters"),
    [
        (IMAGES, {}, 2),
        (IMAGES, {"clusters": 0}, 0),
        (IMAGES, {"recipe": "iso"}, 0),
        (IMAGES[:399], {}, 0),
        (IMAGES.astype(float).reshape(400, -1), {}, 0),
        ({"images": IMAGES, "labels": GRAY_LEVELS}, {}, 0),
        ({"images": IMAGES, "labels": 0 * GRAY_LEVELS}, {}, 2),
        ({"images": IMAGES, "labels": GRAY_LEVELS}, {"unconditional": True}, 2),
        ({"images": IMAGES, "condition": RNG.normal(size=(400, 1))}, {}, 0),
    ],
)
def test_only_large_unconditional_image_datasets_are_clustered_by_default(data, settings, clusters):
    config = plan(data, post_training=0, **settings)
    assert (config.clusters, config.learned_guidance) == (clusters, 1)


def test_custom_module_has_no_clusters():
    assert plan(IMAGES, post_training=0, net=nn.Bilinear(1, 1, 1)).clusters == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prior_samples_clusters_in_proportion_to_their_counts(dtype):
    encoder = ClusterEncoder(5, channels=1)
    encoder.counts = torch.tensor([0, 70, 1, 29, 0])
    labels = encoder.sample_prior(torch.tensor(RNG.normal(size=(50_000, 1, 4, 4))).to(dtype))
    np.testing.assert_allclose(labels.bincount(minlength=5) / 500, encoder.counts, rtol=0.02, atol=0.3)


def test_clusters_require_enough_unlabeled_images():
    with pytest.raises(IsofmError, match="too many for 400"):
        plan(IMAGES, clusters=41)
    with pytest.raises(IsofmError, match="`clusters` needs"):
        plan({"images": IMAGES, "labels": GRAY_LEVELS}, clusters=4, post_training=0)


def test_samples_match_their_clusters_and_the_data_proportions(run):
    generator = load(run)
    bright = generator.sample(2000, seed=0, steps=4).mean((1, 2, 3)) > 125
    noise, condition = generator.inputs(2000, seed=0)
    expected = condition["label"].numpy() == get_cluster_counts(generator).index(100)
    assert np.mean(bright == expected) > 0.98
    assert bright.mean() == pytest.approx(0.25, abs=0.03)
    assert np.abs(np.corrcoef(bright, noise.flatten(1).T)[0, 1:]).max() < 0.08


def test_clusters_are_not_classes(run):
    generator = load(run)
    assert next(generator.batches(2)).labels is None
    with pytest.raises(IsofmError, match="without labels"):
        generator.sample(1, seed=0, label=0)


def test_guidance_extrapolates_from_the_null_cluster(run):
    generator, t = load(run), torch.rand(3)
    (x, condition), v = generator.inputs(3, seed=0), generator.velocity()
    expected = 3 * v(x, t, condition) - 2 * v(x, t)
    torch.testing.assert_close(generator.velocity(3)(x, t, condition), expected, atol=1e-4, rtol=0)


def test_velocity_without_a_condition_uses_the_null_cluster(run):
    v, x, t = load(run).velocity(), torch.randn(3, 1, 4, 4), torch.rand(3)
    torch.testing.assert_close(v(x, t), v(x, t, {"label": torch.full((3,), 2)}))


def test_exported_sampler_takes_only_noise(run, tmp_path):
    generator = load(run)
    generator.bfloat16 = False
    generator.export(tmp_path / "sampler.onnx", steps=1)
    session = onnxruntime.InferenceSession(tmp_path / "sampler.onnx")
    (samples,) = session.run(None, {"noise": generator.inputs(20, seed=0)[0].numpy()})
    np.testing.assert_allclose(samples.astype(int), generator.sample(20, seed=0, steps=1), atol=1)


@pytest.mark.parametrize(("recipe", "dropped"), [("fast", 1), ("fast", 4), ("fast", 290), ("iso", 7)])
def test_fine_tuning_preserves_cluster_indices(run, recipe, dropped):
    tuned = train(IMAGES[dropped:][::-1], init=run, recipe=recipe, updates=1, **SETTINGS)
    expected = [{100: 100, 300: 300 - dropped}[count] for count in get_cluster_counts(load(run))]
    assert get_cluster_counts(tuned) == expected


def test_fine_tuned_run_keeps_its_clusters_after_init_is_deleted(run, tmp_path):
    parent, data = shutil.copytree(run, tmp_path / "parent"), 255 - IMAGES
    first = train(data, tmp_path / "tuned", init=parent, updates=1, **SETTINGS)
    shutil.rmtree(parent)
    resumed = train(data, tmp_path / "tuned", updates=2)
    assert sum(get_cluster_counts(resumed)) == len(data)
    actual, expected = (generator.model.conditions.state_dict() for generator in (resumed, first))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_single_class_data_is_conditioned_on_clusters():
    generator = train({"images": IMAGES, "labels": 0 * GRAY_LEVELS}, updates=1, **SETTINGS)
    assert set(generator.inputs(50, seed=0, label=0)[1]["label"].tolist()) == {0, 1}
    assert set(next(generator.batches(50, guidance=2)).labels) == {0}


@pytest.mark.parametrize("counts", [[0, 0], [-1, 5]])
def test_invalid_cluster_counts_in_a_model_file_are_rejected(run, tmp_path, counts):
    tensors, header, _ = read_tensors(run / "model.safetensors")
    write_tensors(
        tmp_path / "model.safetensors", tensors | {"conditions.label.counts": torch.tensor(counts)}, header
    )
    with pytest.raises(IsofmError, match="corrupt"):
        load(tmp_path)
