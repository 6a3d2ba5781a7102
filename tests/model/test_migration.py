"""Format-1 model files whose checksum is valid but whose metadata has been edited."""

import math
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from isofm import IsofmError
from isofm.model.generator import load
from isofm.utils.tensorfile import CorruptFileError, read_tensors, write_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
MISSING = object()


@pytest.fixture
def write_edited_model(tmp_path, monkeypatch):
    """A function that copies a fixture's model, with the metadata field at a dotted key set or deleted."""

    def write_model(fixture, key, value):
        tensors, header, _ = read_tensors(FIXTURES / fixture / "run/model.safetensors")
        *parents, field = key.split(".")
        parent = reduce(getitem, parents, header)
        if value is MISSING:
            del parent[field]
        else:
            parent[field] = value
        path = tmp_path / "model.safetensors"
        with monkeypatch.context() as patch:
            patch.setattr("isofm.utils.tensorfile.FORMAT", 1)
            write_tensors(path, tensors, header)
        assert read_tensors(path).version == 1
        return path

    return write_model


@pytest.mark.parametrize("fixture", ["mlp", "hybrid-table", "unet-clusters"])
def test_valid_metadata_edit_loads(write_edited_model, fixture):
    assert load(write_edited_model(fixture, "recipe", "iso"), device="cpu").metadata.recipe == "iso"


@pytest.mark.parametrize(
    ("fixture", "key", "value"),
    [
        ("hybrid-table", "data", MISSING),
        ("hybrid-table", "data", None),
        ("hybrid-table", "data", "table"),
        ("hybrid-table", "data.whole", [True]),
        ("hybrid-table", "data.scaling", [1, 2]),
        ("hybrid-table", "data.condition_scaling", "none"),
        ("hybrid-table", "data.scaling.mean", "zero"),
        ("hybrid-table", "data.scaling.mean", [[0], [0, 0]]),
        ("hybrid-table", "data.scaling.mean", [10**400, 0]),
        ("hybrid-table", "data.scaling.mean", [math.nan, 0]),
        ("hybrid-table", "data.scaling.scale", [0, 1]),
        ("hybrid-table", "guidable", "perhaps"),
        ("unet-clusters", "clusters", 2),
        ("unet-clusters", "clusters.centres", MISSING),
        ("unet-clusters", "clusters.centres", [[0] * 192, [0]]),
        ("unet-clusters", "clusters.centres", [[300] * 192] * 2),
        ("unet-clusters", "clusters.counts", None),
        ("unet-clusters", "clusters.counts", [0, 0]),
        ("unet-clusters", "clusters.counts", [-1, 5]),
    ],
)
def test_invalid_metadata_raises_corrupt_file_error(write_edited_model, fixture, key, value):
    with pytest.raises(CorruptFileError, match=r"model\.safetensors is corrupt"):
        load(write_edited_model(fixture, key, value), device="cpu")


@pytest.mark.parametrize(
    ("fixture", "key", "value"),
    [
        ("hybrid-table", "data.scaling", None),
        ("hybrid-table", "data.scaling.low", MISSING),
        ("hybrid-table", "data.scaling.mean", [0]),
        ("unet-clusters", "clusters", None),
        ("unet-clusters", "clusters.counts", [1, 2, 3]),
    ],
)
def test_missing_or_misshapen_statistics_are_rejected(write_edited_model, fixture, key, value):
    with pytest.raises(IsofmError, match=r"model\.safetensors (is corrupt|do not fit)"):
        load(write_edited_model(fixture, key, value), device="cpu")
