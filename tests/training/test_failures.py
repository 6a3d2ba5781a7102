"""Non-finite gradients, divergence and running out of memory."""

import numpy as np
import pytest
import torch

from isofm import IsofmError, load
from isofm.utils.tensorfile import read_tensors


def inject_nan_gradient(step):
    weight = next(step.objective.parameters())
    weight.grad = torch.full_like(weight, torch.nan)


def test_out_of_memory_names_the_settings_and_leaves_the_directory_reusable(
    run, patch_updates, expected_model
):
    patch_updates([1], lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(IsofmError, match=r"`batch_size=16`.*`accumulate=2`"):
        run.train(batch_size=16)
    run.train()
    assert run.read_model_bytes() == expected_model


@pytest.mark.parametrize("post_training", [0, 0.5])
def test_a_skipped_update_changes_no_state(run, patch_updates, create_net, post_training):
    patch_updates([7], inject_nan_gradient)
    run.train(net=create_net(), post_training=post_training, checkpoint_seconds=1e-9)
    before, after = (read_tensors(path).tensors for path in run.list_checkpoints())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert run.read_metrics()[-1]["skipped"] == 1


def test_consecutive_skips_stop_the_run_with_its_last_finite_state(run, patch_updates):
    patch_updates(range(20, 100), inject_nan_gradient)
    with pytest.raises(IsofmError, match=r"update 50: 30 consecutive updates.*not finite"):
        run.train(updates=100)
    assert run.read_last_checkpoint().tensors["flow.optimizer.step"] == 20
    assert np.isfinite(load(run.path).sample(2)).all()


def test_a_student_that_skips_every_update_is_not_saved(run, patch_updates, expected_model):
    patch_updates(range(4, 8), inject_nan_gradient)
    with pytest.raises(IsofmError, match=r"update 8: 4 consecutive updates.*not finite"):
        run.train()
    assert load(run.path).model.student is None
    run.train()
    assert run.read_model_bytes() == expected_model


def test_a_diverged_model_is_not_saved(run, expected_model):
    with pytest.raises(IsofmError, match="`learning_rate`"):
        run.train(learning_rate=1e30)
    run.train()
    assert run.read_model_bytes() == expected_model and len(run.read_metrics()) == 2  # one for each stage
