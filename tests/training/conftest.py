import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from isofm.training import api
from isofm.training.loop import TrainLoop
from isofm.training.step import TrainStep
from isofm.utils.tensorfile import read_tensors

DATA = {"data": np.random.default_rng(0).normal(size=(40, 3)), "labels": np.arange(40) % 2}
SETTINGS = {"net": "mlp-tiny", "updates": 8, "batch_size": 8, "coupling": "independent", "device": "cpu"}
ORIGINAL_STEP, ORIGINAL_RUN_STAGE = TrainStep.__call__, TrainLoop.run_stage


class CustomModule(nn.Module):
    """A user's module, with buffers and dropout."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))

    def forward(self, x, t, label):
        return self.layers(torch.cat([x, t[:, None], label[:, None]], 1))


@dataclass(frozen=True)
class SmallRun:
    """Trains with `SETTINGS` in `path`, and reads what training wrote there."""

    path: Path | None

    def train(self, data=DATA, **settings):
        return api.train(data, self.path, **SETTINGS | settings)

    def read_model_bytes(self):
        return (self.path / "model.safetensors").read_bytes()

    def list_checkpoints(self):
        return sorted(self.path.glob("state-*"))

    def read_last_checkpoint(self):
        return read_tensors(self.list_checkpoints()[-1])

    def read_metrics(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def snapshot_files(self):
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in self.path.glob("[!.]*.*")}


@pytest.fixture
def data():
    return DATA


@pytest.fixture
def create_module():
    return CustomModule


@pytest.fixture(params=[lambda: "mlp-tiny", CustomModule], ids=["built-in", "custom"])
def create_net(request):
    """A factory for the `net` argument."""
    return request.param


@pytest.fixture
def run(tmp_path):
    return SmallRun(tmp_path / "run")


@pytest.fixture
def other_run(tmp_path):
    return SmallRun(tmp_path / "other")


@pytest.fixture
def train():
    """Trains without a run directory."""
    return SmallRun(None).train


@pytest.fixture(scope="session")
def expected_model(tmp_path_factory):
    """The model file of an uninterrupted run."""
    run = SmallRun(tmp_path_factory.mktemp("uninterrupted"))
    run.train()
    return run.read_model_bytes()


@pytest.fixture
def patch_updates(monkeypatch):
    """`patch_updates(updates, hook)` calls `hook(step)` once before each of these updates.

    They count from the start of the run. With `SETTINGS`, 0 to 3 are pretraining and 4 to 7 post-training.
    """

    def install_hook(updates, hook):
        pending = set(updates)

        def run_stage(loop, *stage_arguments):
            def run_step(step, *arguments):
                if loop.progress.update in pending:
                    pending.remove(loop.progress.update)
                    hook(step)
                return ORIGINAL_STEP(step, *arguments)

            with mock.patch.object(TrainStep, "__call__", run_step):
                ORIGINAL_RUN_STAGE(loop, *stage_arguments)

        monkeypatch.setattr(TrainLoop, "run_stage", run_stage)

    return install_hook


@pytest.fixture
def interrupted_run(run, patch_updates):
    """A run that exited after four of its eight updates, with a checkpoint after each."""

    def exit_process(step):
        raise SystemExit

    patch_updates([4], exit_process)
    with pytest.raises(SystemExit):
        run.train(checkpoint_seconds=1e-9)
    return run
