import json
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image
from torch import nn

from isofm import train
from isofm.data import read
from isofm.metrics import cache as summary_cache
from isofm.metrics import features, networks, reference, summary
from isofm.metrics.distances import frechet
from isofm.metrics.evaluation import evaluate
from isofm.metrics.score import Score
from isofm.model.flow_model import FlowModel
from isofm.model.generator import Generator
from isofm.model.metadata import ModelMetadata
from isofm.nets import Architecture
from isofm.processors import create_processor
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import IsofmError


def create_images(count, seed=0, shape=(4, 4, 3)):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def create_generator(data, net=None):
    """An untrained model of `data`."""
    data = read(data)
    schema, shape = data.schema, create_processor(data.schema).model_shape
    architecture = Architecture.named(
        "custom" if net else "mlp-tiny", shape, len(schema.classes), schema.condition_size
    )
    metadata = ModelMetadata(
        architecture=architecture, data=schema, recipe="fm", supports_guidance=bool(schema.classes)
    )
    flow_model = FlowModel(metadata, net)
    flow_model.processor.fit(data)
    flow_model.conditions.fit(data)
    return Generator(flow_model, "cpu")


def test_streamed_distance_equals_the_distance_of_the_whole_sets(monkeypatch):
    monkeypatch.setattr(summary, "MAX_PAIRWISE_ROWS", 100)
    samples, real = create_images(1100) // 2, create_images(700, 1)
    (score,) = evaluate(samples, real, features="pixels")
    assert score.distance == pytest.approx(frechet(torch.tensor(samples / 255), torch.tensor(real / 255)))
    assert list(score.values) == ["fd", "kid", "precision", "recall", "copies"]
    assert (score.features, score.samples, score.references, score.steps) == ("pixels", 1100, 700, None)
    assert Score(**json.loads(json.dumps(score.as_dict()))) == score


def test_sweep_scores_the_output_of_generator_sample():
    data = {"images": create_images(60), "labels": np.arange(60) % 3}
    generator = create_generator(data)
    scores = evaluate(
        generator, data, steps=(1, 2), guidance=(1, 2), solver="heun", features="random", n=40, seed=3
    )
    assert [(s.steps, s.guidance, s.nfe) for s in scores] == [(1, 1, 2), (2, 1, 4), (1, 2, 4), (2, 2, 8)]
    samples = generator.sample(40, steps=2, guidance=2, solver="heun", seed=3)
    assert evaluate(samples, data, features="random")[0].values == pytest.approx(scores[-1].values)


def test_scores_do_not_depend_on_the_batch_size():
    data = create_images(50)
    generator = create_generator(data)
    small_batches, single_batch = (
        evaluate(generator, data, steps=1, features="pixels", n=50, batch_size=b)[0] for b in (7, 50)
    )
    assert small_batches.values == pytest.approx(single_batch.values, rel=1e-3)


def test_data_is_read_at_the_resolution_of_the_run(tmp_path):
    create_generator(create_images(20)).save(tmp_path / "run" / "model.safetensors")
    (score,) = evaluate(
        tmp_path / "run", create_images(20, shape=(8, 8, 3)), steps=2, features="pixels", n=10
    )
    assert (score.resolution, score.steps, score.solver) == ("4x4", 2, "euler")


def test_subset_of_sorted_samples_is_random():
    values = np.sort(np.random.default_rng(0).normal(size=(2000, 1)), axis=0)
    assert evaluate(values, values, n=300)[0].distance < 0.25


def test_vectors_are_compared_in_the_standardized_units_of_the_data():
    real, samples = 1000 * np.random.default_rng(0).normal(size=(2, 300, 1))
    (score,) = evaluate(samples + 500, real)
    expected = scipy.stats.wasserstein_distance(samples[:, 0] + 500, real[:, 0]) / real.std()
    assert (score.features, score.distance_name) == ("standardised", "wasserstein")
    assert score.distance == pytest.approx(expected, rel=5e-3)


def test_copies_are_detected_against_the_training_examples():
    training, held_out = create_images(80), create_images(80, 1)
    assert evaluate(training, held_out, features="pixels", training=training)[0].values["copies"] == 1
    assert evaluate(held_out, held_out, features="pixels", training=training)[0].values["copies"] == 0


def test_named_data_uses_the_test_split_for_scores_and_the_training_split_for_copies():
    training, test = (read("moons", split=split).examples[:300] for split in ("train", "test"))
    assert evaluate(training, "moons")[0].values["copies"] > 0.95
    assert evaluate(test, "moons")[0].values["copies"] < 0.1


def test_default_features_and_their_reference_splits(monkeypatch):
    splits = []
    monkeypatch.setattr(networks, "load_inception", lambda *_: features.compute_thumbnails)
    monkeypatch.setattr(reference, "read", lambda x, split=None, **_: splits.append(split) or read(x))
    color, grayscale = (
        evaluate(x, x, copies=False)[0] for x in (create_images(9), create_images(9, shape=(4, 4, 1)))
    )
    assert (color.features, color.distance_name) == ("inception", "fid")
    assert (grayscale.features, grayscale.distance_name) == ("random", "fd")
    assert splits == ["train", "test"]


def test_continuous_conditions_come_from_the_data():
    class ConditionRecorder(nn.Module):
        def forward(self, x, t, condition):
            received.append(condition)
            return x

    received = []
    data = read(
        {"data": np.random.default_rng(0).normal(size=(30, 2)), "condition": np.arange(30.0)[:, None]}
    )
    evaluate(create_generator(data, ConditionRecorder()), data, steps=1, n=60)
    expected = torch.tensor(scipy.stats.zscore(data.condition[:, 0])).float()
    torch.testing.assert_close(torch.cat(received)[:60, 0].sort().values, expected.repeat_interleave(2))


def test_forecast_metrics_detect_a_model_that_ignores_its_condition():
    class LinearModel(nn.Module):
        def __init__(self, slope):
            super().__init__()
            self.slope = slope

        def forward(self, x, t, condition):  # one Euler step gives slope * condition + 0.6 * noise
            return self.slope * condition - 0.4 * x

    condition, noise = np.random.default_rng(0).normal(size=(2, 400, 8))
    data = {"data": 0.8 * condition + 0.6 * noise, "condition": condition}
    correct, reversed_slope = (
        evaluate(create_generator(data, LinearModel(slope)), data, steps=1, n=800, copies=False)[0].values
        for slope in (0.8, -0.8)
    )
    expected = {"crps": 0.6 / np.sqrt(np.pi), "coverage_90": 0.9, "coverage_50": 0.5, "spread": 1}
    assert {name: correct[name] for name in expected} == pytest.approx(expected, abs=0.06)
    assert reversed_slope["wasserstein"] == pytest.approx(correct["wasserstein"], rel=0.2)
    assert reversed_slope["coverage_90"] < 0.55


@pytest.mark.parametrize(("counts", "smallest"), [((49, 49), None), ((20, 60), 20), ((60, 30), 30)])
def test_fewer_examples_than_features_carry_a_caution(counts, smallest):
    (score,) = evaluate(*map(create_images, counts), features="pixels", copies=False)
    assert f"{smallest} examples" in score.caution if smallest else score.caution is None


def test_stored_moments_used_in_place_of_images_are_reported(tmp_path, caplog):
    np.savez(tmp_path / "both.npz", images=create_images(9), mu=np.zeros(48), sigma=np.eye(48))
    evaluate(create_images(9), tmp_path / "both.npz", features="pixels")
    assert "stored mu and sigma" in caplog.text and "'images'" in caplog.text


def test_paired_condition_images_come_from_the_data(tmp_path, monkeypatch):
    images = {"after": create_images(6, shape=(8, 8, 3)), "before": create_images(6, 1, shape=(8, 8, 3))}
    for name, batch in images.items():
        (tmp_path / name).mkdir()
        for index, image in enumerate(batch):
            Image.fromarray(image).save(tmp_path / name / f"{index}.png")
    options = {"condition_images": [tmp_path / "before"]}
    generator = train(tmp_path / "after", net="mlp-tiny", updates=1, recipe="fm", batch_size=4, **options)
    monkeypatch.setattr(generator, "batches", batches := mock.Mock(wraps=generator.batches))
    evaluate(generator, tmp_path / "after", steps=1, n=6, features="pixels", **options)
    (received,) = batches.call_args.kwargs["condition"].values()
    np.testing.assert_array_equal(np.unique(received, axis=0), np.unique(images["before"], axis=0))
    with pytest.raises(IsofmError, match="against data with"):
        evaluate(generator, tmp_path / "after", n=6, features="pixels")


def test_table_is_read_with_the_columns_of_the_model(tmp_path):
    pytest.importorskip("pyarrow")
    rows = np.random.default_rng(0).normal(size=(30, 2))
    path = tmp_path / "table.csv"
    path.write_text("a,note,kind,b\n" + "".join(f"{a},text,{'xy'[int(a > 0)]},{b}\n" for a, b in rows))
    generator = create_generator(read(path, label_column="kind", skip_columns=["note"]))
    assert evaluate(generator, path, steps=1, n=20, skip_columns=["note"])[0].references == 30
    path.write_text(path.read_text().replace("a,note,kind,b", "b,note,kind,a"))
    assert evaluate(generator, path, steps=1, n=20)[0].references == 30  # columns are matched by name
    path.write_text(path.read_text().replace("b,note", "c,note"))
    with pytest.raises(IsofmError, match="'b' is absent"):
        evaluate(generator, path, steps=1, n=20, skip_columns=["note"])


def test_cache_is_keyed_by_content_and_recovers_from_corruption(cache, monkeypatch):
    calls = []
    monkeypatch.setattr(
        summary_cache, "compute_summary", lambda *a: calls.append(1) or summary.compute_summary(*a)
    )
    samples, real = create_images(20), create_images(30, 1)
    first = evaluate(samples, real, features="pixels")
    assert evaluate(samples, real.copy(), features="pixels") == first and len(calls) == 1
    (cache_file,) = cache.rglob("*.safetensors")
    cache_file.write_bytes(cache_file.read_bytes()[:-9])
    assert evaluate(samples, real, features="pixels") == first and len(calls) == 2
    real[-1, -1, -1, -1] ^= 1
    assert evaluate(samples, real, features="pixels") != first
    assert evaluate(samples, real, features="random")[0].distance != first[0].distance and len(calls) == 4


def test_unwritable_cache_is_not_an_error(cache):
    cache.write_text("a file, where a directory should be")
    assert evaluate(create_images(5), create_images(5), features="pixels")[0].distance == pytest.approx(
        0, abs=1e-9
    )


def test_extractors_with_the_same_name_do_not_share_a_cache_entry():
    def create_extractor(factor):
        def inception(images):
            return factor * images.flatten(1).float()

        return inception

    unit, doubled = (
        evaluate(create_images(20), create_images(20, 1), features=create_extractor(k))[0] for k in (1, 2)
    )
    assert doubled.distance == pytest.approx(4 * unit.distance)
    assert (unit.features, unit.distance_name) == ("custom:inception", "fd")


def test_mu_sigma_file_gives_the_distance_to_its_data(tmp_path):
    samples, real = create_images(90), create_images(80, 1)
    flat = real.transpose(0, 3, 1, 2).reshape(80, -1) / 255
    np.savez(tmp_path / "stats.npz", mu=flat.mean(0), sigma=np.cov(flat.T))
    (score,) = evaluate(samples, tmp_path / "stats.npz", features="pixels")
    assert score.values == pytest.approx({"fd": evaluate(samples, real, features="pixels")[0].distance})
    assert score.references is None
    with pytest.raises(IsofmError, match="have 48 features, but random gives 352"):
        evaluate(samples, tmp_path / "stats.npz", features="random")


def test_two_identical_images_give_finite_scores():
    (score,) = evaluate(np.zeros((2, 4, 4, 1), np.uint8), create_images(2, shape=(4, 4, 1)))
    assert score.distance > 0 and np.isfinite(list(score.values.values())).all()


def test_summary_of_a_long_stream_uses_bounded_memory():
    def iter_batches(start, stop):
        return (np.ones((500, 256), np.float32) for _ in range(start, stop, 500))

    extractor = features.Features("first_two", lambda x: x[:, :2], torch.device("cpu"))
    tracemalloc.start()
    result = summary.compute_summary(summary.ExampleStream(100_000, iter_batches), extractor, ProcessGroup())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # of 100 MB
    assert (result.moments.count, len(result.features)) == (100_000, summary.MAX_PAIRWISE_ROWS)


@pytest.mark.parametrize(
    ("samples", "data", "settings", "message"),
    [
        (create_images(1), create_images(5), {"features": "pixels"}, "at least 2 samples"),
        (create_images(5), create_images(1), {"features": "pixels"}, "at least 2 real"),
        (create_images(5), create_images(5), {"features": "pixels", "n": 0}, "at least 2, got 0"),
        (create_images(5), create_images(5), {"features": "pixels", "seed": -1}, "seed"),
        (create_images(5, shape=(4, 4, 1)), create_images(5), {}, "same kind and shape"),
        (np.eye(3), np.eye(4), {}, "same kind and shape"),
        (np.eye(3), np.eye(3), {"features": "dinov2"}, "for images"),
    ],
)
def test_invalid_arguments_are_rejected(samples, data, settings, message):
    with pytest.raises(IsofmError, match=message):
        evaluate(samples, data, **settings)


WORKER_SCRIPT = """
import json, os, pathlib, isofm

def compute_metrics(**settings):
    scores = isofm.evaluate("model.safetensors", "data.npy", steps=1, features="pixels", n=41, **settings)
    return scores[0].values

rank = os.environ["RANK"]
results = [compute_metrics(), compute_metrics(), *([compute_metrics(alone=True)] if rank == "0" else [])]
pathlib.Path(f"{rank}.json").write_text(json.dumps(results))
"""


def test_two_processes_give_the_single_process_score(tmp_path):
    data = create_images(33)
    np.save(tmp_path / "data.npy", data)
    generator = create_generator(data)
    generator.save(tmp_path / "model.safetensors")
    (tmp_path / "process.py").write_text(WORKER_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", "process.py"], cwd=tmp_path, check=True, timeout=180)
    expected = evaluate(generator, data, steps=1, features=lambda x: features.compute_thumbnails(x), n=41)[
        0
    ].values
    results = [values for rank in "01" for values in json.loads((tmp_path / f"{rank}.json").read_text())]
    assert results == [pytest.approx(expected, rel=1e-4)] * 5
