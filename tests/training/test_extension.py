"""Changing the budget of a saved run, and the model that an unfinished run serves."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from isofm import load
from isofm.model.run_directory import RunDirectory
from isofm.studies.runs import Run
from isofm.training.budget import create_budget
from isofm.training.checkpoint import TrainProgress
from isofm.training.config import Config


@pytest.fixture
def train_until(run, patch_updates):
    """`train_until(update, **settings)` presses Ctrl-C so that the run stops after `update` updates."""

    def train_and_interrupt(update, **settings):
        patch_updates([update - 1], lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run.train(**settings)

    return train_and_interrupt


def get_student_updates(run):
    return run.read_last_checkpoint().tensors["student.optimizer.step"]


@pytest.mark.parametrize(("updates", "stop"), [(10**6, 12), (12, 10), (12, 12)])
def test_an_interrupted_extension_keeps_the_finished_model(
    run, train_until, expected_model, caplog, updates, stop
):
    run.train()
    train_until(stop, updates=updates)
    assert run.read_model_bytes() == expected_model
    assert load(run.path).nfe() == 1 and "unfinished" not in caplog.text
    assert (Run(run.path).update_count, Run(run.path).config.updates) == (8, 8)


@pytest.mark.parametrize("budget", [{"updates": 8}, {"updates": 3}, {"epochs": 1}, {"minutes": 1e-9}])
def test_a_mistyped_extension_can_be_withdrawn(run, train_until, expected_model, budget):
    expected = run.train().sample(3, seed=0)
    train_until(12, updates=10**6)
    checkpoints = run.list_checkpoints()
    for settings in (budget, {}):
        np.testing.assert_array_equal(run.train(**{"updates": None} | settings).sample(3, seed=0), expected)
    assert run.read_model_bytes() == expected_model and run.list_checkpoints() == checkpoints
    assert RunDirectory(run.path).read_settings()["updates"] == 8


@pytest.mark.parametrize("budget", [{"updates": 30}, {"updates": None, "epochs": 6}])
def test_a_corrected_extension_finishes_and_replaces_the_model(run, train_until, expected_model, budget):
    run.train()
    train_until(12, updates=10**6)
    assert run.train(**budget).nfe() == 1 and run.read_model_bytes() != expected_model
    assert (Run(run.path).update_count, get_student_updates(run)) == (30, 15)


@pytest.mark.parametrize(("budget", "stop"), [(1000, 14), (24, 13)])
def test_a_lowered_budget_still_gives_the_student_its_share(run, train_until, budget, stop):
    train_until(stop, updates=budget)
    train_until(stop + 2, updates=10)
    assert run.train(updates=10).nfe() == 1 and get_student_updates(run) == 5


@pytest.mark.parametrize(("minutes", "fraction", "seconds"), [(10, 0.25, 600), (2, 0.75, 180), (0.5, 1, 135)])
def test_a_budget_in_minutes_continues_from_the_time_used(minutes, fraction, seconds):
    progress = TrainProgress(update=9, seconds=150, post_training_start=8, stage_start_seconds=120)
    budget = create_budget(Config(minutes=minutes, batch_size=1), 1, progress, 0)
    assert (progress.fraction, budget.seconds) == (fraction, seconds)


@pytest.mark.parametrize(("stop", "percentage"), [(1, "12%"), (5, "62%")])
def test_an_unfinished_model_warns_and_samples_its_flow(run, train_until, tmp_path, caplog, stop, percentage):
    train_until(stop)
    for source in (run.path, shutil.copy(run.path / "model.safetensors", tmp_path)):
        caplog.clear()
        assert load(source).nfe() == 16
        assert f"unfinished: its model was saved at {percentage}" in caplog.text
    run.train()
    caplog.clear()
    assert load(run.path).nfe() == 1 and not caplog.text


@pytest.mark.parametrize(("name", "is_unfinished"), [("unet-interrupted", True), ("unet-clusters", False)])
def test_an_unfinished_run_of_format_1_warns(caplog, name, is_unfinished):
    load(Path(__file__).parents[1] / "fixtures/format-1" / name / "run")
    assert ("unfinished" in caplog.text) == is_unfinished
