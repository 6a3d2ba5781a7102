"""Repeating an interrupted command gives the model of an uninterrupted run."""

import signal
import sys

import numpy as np
import pytest
import torch

from isofm import IsofmError, load
from isofm.model.run_directory import RunDirectory


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_resumes_bit_for_bit(
    run, other_run, patch_updates, signal_number, create_net
):
    other_run.train(net=create_net())
    handler = signal.getsignal(signal_number)
    patch_updates([3], lambda _: signal.raise_signal(signal_number))
    with pytest.raises(KeyboardInterrupt):
        run.train(net=create_net())
    assert signal.getsignal(signal_number) is handler
    assert run.read_last_checkpoint().header["update"] == 4
    net = create_net()
    assert load(run.path, net=None if isinstance(net, str) else net).sample(2, seed=0).shape == (2, 3)
    run.train(net=create_net())
    assert run.read_model_bytes() == other_run.read_model_bytes()


@pytest.mark.parametrize("update", [2, 4, 6])
def test_a_custom_module_resumes_after_an_exit_without_a_final_save(
    run, other_run, patch_updates, create_module, update
):
    other_run.train(net=create_module())
    patch_updates([update], lambda _: sys.exit())
    with pytest.raises(SystemExit):
        run.train(net=create_module(), checkpoint_seconds=1e-9)
    run.train(net=create_module())
    assert run.read_model_bytes() == other_run.read_model_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, r"`seed=1` \(it was 0\)"), ({"clip": 2}, r"`clip=2.0` \(it was 1.0\)")],
)
def test_a_changed_setting_is_rejected_by_name(interrupted_run, change, message):
    before = interrupted_run.snapshot_files()
    with pytest.raises(IsofmError, match=message):
        interrupted_run.train(**change)
    assert interrupted_run.snapshot_files() == before


def test_changed_data_is_rejected(interrupted_run, data):
    before = interrupted_run.snapshot_files()
    with pytest.raises(IsofmError, match="data has changed"):
        interrupted_run.train(data | {"data": data["data"] + 1e-9})
    assert interrupted_run.snapshot_files() == before


def test_a_setting_that_does_not_apply_to_the_data_is_saved_and_can_be_repeated(run, data, patch_updates):
    first = run.train(data["data"], label_dropout=0.2)
    assert not first.metadata.supports_guidance
    assert RunDirectory(run.path).read_settings()["label_dropout"] == 0.2
    before = run.snapshot_files()
    patch_updates(range(9), lambda _: pytest.fail("a finished run was trained again"))
    np.testing.assert_array_equal(
        run.train(data["data"], label_dropout=0.2).sample(3, seed=0), first.sample(3, seed=0)
    )
    assert run.snapshot_files() == before


def test_an_equivalent_resolution_or_device_resumes(run):
    images = {"images": np.zeros((4, 8, 8), np.uint8)}
    for resolution in ("4", 4, "4x4"):
        run.train(images, resolution=resolution, updates=1, post_training=0, device=torch.device("cpu"))
    with pytest.raises(IsofmError, match=r"`resolution=6` \(it was 4\)"):
        run.train(images, resolution=6, updates=1)
