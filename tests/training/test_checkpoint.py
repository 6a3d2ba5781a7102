"""Checkpoints and model files: their contents, corruption and a full disk."""

import errno
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from isofm import IsofmError


def flip_last_bit(path):
    contents = path.read_bytes()
    path.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))


def test_a_full_disk_keeps_the_last_checkpoint(interrupted_run, expected_model, monkeypatch):
    def write_half(path, contents):
        with path.open("wb") as file:
            file.write(contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    run, checkpoints = interrupted_run, interrupted_run.list_checkpoints()
    with monkeypatch.context() as patch, pytest.raises(IsofmError, match="disk is full"):
        patch.setattr(Path, "write_bytes", write_half)
        run.train()
    assert run.list_checkpoints() == checkpoints and not list(run.path.glob(".partial*"))
    run.train()
    assert run.read_model_bytes() == expected_model


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(run, patch_updates, expected_model):
    patch_updates([5], lambda _: sys.exit())
    with pytest.raises(SystemExit):
        run.train(checkpoint_seconds=1e-9)
    previous, newest = run.list_checkpoints()  # one from each stage
    flip_last_bit(newest)
    run.train(checkpoint_seconds=60)
    assert run.read_model_bytes() == expected_model
    assert previous.exists() and not newest.exists()


def test_a_run_with_no_intact_checkpoint_is_not_overwritten(interrupted_run):
    for path in interrupted_run.list_checkpoints():
        flip_last_bit(path)
    before = interrupted_run.snapshot_files()
    with pytest.raises(IsofmError, match=r"no intact checkpoint.*`init="):
        interrupted_run.train()
    assert interrupted_run.snapshot_files() == before


def test_a_finished_run_rewrites_only_a_missing_corrupt_or_stale_model(
    interrupted_run, expected_model, patch_updates
):
    run, stale = interrupted_run, interrupted_run.read_model_bytes()
    samples = run.train().sample(3, seed=0)
    before = run.snapshot_files()
    patch_updates(range(9), lambda _: pytest.fail("a finished run was trained again"))
    np.testing.assert_array_equal(run.train().sample(3, seed=0), samples)
    assert run.snapshot_files() == before
    for invalidate in (Path.unlink, flip_last_bit, lambda path: path.write_bytes(stale)):
        invalidate(run.path / "model.safetensors")
        run.train()
        assert run.read_model_bytes() == expected_model


class OrderedLayers(nn.Module):
    """Registers its layers in `order`. The hidden ones have one shape, so a swap would raise no error."""

    def __init__(self, order):
        super().__init__()
        torch.manual_seed(1)
        sizes = {"input": (3, 32), "lower": (32, 32), "upper": (32, 32), "output": (32, 3)}
        layers = {name: nn.Linear(*size) for name, size in sizes.items()}
        for name in order:
            self.add_module(name, layers[name])

    def forward(self, x, t, label):
        return self.output(self.upper(self.lower(self.input(x).tanh()).tanh()).tanh())


@pytest.mark.parametrize(
    ("optimizer", "hidden_keys"), [("muon", ["momentum"]), ("adamw", ["exp_avg", "exp_avg_sq"])]
)
def test_optimizer_state_is_saved_by_parameter_name_and_survives_reordered_layers(
    run, other_run, optimizer, hidden_keys
):
    order = ["input", "lower", "upper", "output"]
    for each, resumed_order in ((run, order[::-1]), (other_run, order)):
        each.train(net=OrderedLayers(order), optimizer=optimizer, post_training=0)
        each.train(net=OrderedLayers(resumed_order), updates=12)
    actual, expected = (each.read_last_checkpoint().tensors for each in (run, other_run))

    expected_names = {"flow.optimizer.step"}
    for name, _ in OrderedLayers(order).named_parameters():
        keys = hidden_keys if name in ("lower.weight", "upper.weight") else ["exp_avg", "exp_avg_sq"]
        expected_names |= {f"flow.optimizer.module.{name}.{key}" for key in keys}
    assert {name for name in actual if name.startswith("flow.optimizer.")} == expected_names
    assert actual["flow.optimizer.step"] == 12
    torch.testing.assert_close(actual, expected)  # the gradient norm is summed in registration order
