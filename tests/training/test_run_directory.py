"""The run directory: its lock, the paths that are rejected, and its temporary files."""

import json
from pathlib import Path

import pytest
from PIL import Image

import isofm
from isofm import IsofmError
from isofm.model.run_directory import RunDirectory


def test_a_locked_run_rejects_a_second_command(interrupted_run):
    before = interrupted_run.snapshot_files()
    with RunDirectory(interrupted_run.path).lock(), pytest.raises(IsofmError, match="Another command"):
        interrupted_run.train()
    assert interrupted_run.snapshot_files() == before


def test_a_directory_with_unrelated_files_is_rejected(run):
    run.path.mkdir()
    (run.path / "config.toml").write_text("unrelated")
    with pytest.raises(IsofmError, match="not a run"):
        run.train()
    assert [path.name for path in run.path.iterdir()] == ["config.toml"]


def test_a_run_inside_its_image_directory_is_rejected(run):
    Image.new("L", (4, 4)).save(run.path.parent / "a.png")
    with pytest.raises(IsofmError, match="inside the data directory"):
        run.train(run.path.parent)
    assert not run.path.exists()


def test_a_built_in_name_takes_precedence_over_a_directory_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("moons").mkdir()
    isofm.train("moons", "moons", net="mlp-tiny", updates=1, coupling="independent", device="cpu")
    assert json.loads(Path("moons/run.json").read_text())["data"] == "moons"


def test_resuming_removes_its_own_temporary_files_and_not_those_of_sampling(interrupted_run):
    directory = interrupted_run.path
    training_file = directory / ".partial-1-state-000000005.safetensors"
    sampling_files = [directory / "samples/.partial-1/0.png", directory / ".partial-1-samples.npz"]
    for path in (training_file, *sampling_files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    interrupted_run.train()
    assert not training_file.exists() and all(path.exists() for path in sampling_files)
