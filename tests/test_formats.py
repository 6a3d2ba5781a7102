"""Runs saved in every released format still give their samples, and resume to the same model."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import isofm
from isofm.flow import penalty
from isofm.nets.architecture import SIZES

FIXTURES = sorted(Path(__file__).parent.glob("fixtures/format-*/*/"))
FINISHED_RUN = Path(__file__).parent / "fixtures/format-1/unet-clusters"
SAMPLING = {
    "1": {"steps": 1},
    "2": {"steps": 2},
    "8": {"steps": 8},
    "32": {"steps": 32},
    "guided": {"steps": 2, "guidance": 2.0},
    "midpoint": {"steps": 2, "solver": "midpoint"},
}

pytestmark = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")


@pytest.fixture
def directory(fixture, tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES["dit"], "micro", (32, 2, 2))  # the smallest named DiT would take 11 MB
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # the fixtures were computed without bfloat16
    return shutil.copytree(fixture, tmp_path / fixture.name)


def assert_samples_match(generator, directory, prefix):
    """Compare every array whose key, "saved_NAME" or "resumed_NAME", starts with `prefix`."""
    with np.load(directory / "samples.npz") as file:
        arrays = {key.partition("_")[2]: file[key] for key in file if key.startswith(prefix)}
    assert arrays
    condition = [1.0, 2.0] if generator.schema.condition_size else None
    for name, expected in arrays.items():
        samples = generator.sample(6, condition=condition, seed=0, **SAMPLING[name])
        tolerance = 1 if samples.dtype == np.uint8 else 1e-3
        np.testing.assert_allclose(samples.astype(float), expected, atol=tolerance, err_msg=name)


def test_a_saved_model_gives_its_samples(directory):
    assert_samples_match(isofm.load(directory / "run/model.safetensors", device="cpu"), directory, "saved")


def test_a_saved_run_resumes_to_the_same_model(fixture, directory, monkeypatch):
    if fixture.parent.name == "format-1":  # the automatic penalty of that release
        monkeypatch.setattr(
            penalty, "_compute_automatic_weight", lambda _, x, t, eps, alpha: alpha * (1 - t) ** alpha
        )
    (data,) = directory.glob("data.*")
    if fixture == FINISHED_RUN:
        # It resumes only if extended. Format 1 then refitted its calibration, which only Euler applies.
        assert_samples_match(isofm.train(data, directory / "run", updates=144), directory, "resumed_midpoint")
    else:
        assert_samples_match(isofm.train(data, directory / "run"), directory, "resumed")
