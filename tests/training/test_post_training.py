"""The second stage: selecting its loss, and resuming and extending a run of two stages."""

import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from isofm import IsofmError, load, sample
from isofm.nets import backbones
from isofm.training import endpoints
from isofm.training.api import plan

RNG = np.random.default_rng(0)
IMAGES = {"images": RNG.integers(256, size=(8, 4, 4, 3), dtype=np.uint8), "labels": np.arange(8) % 2}
CONDITIONED_IMAGES = IMAGES | {"condition": RNG.normal(size=(8, 1))}
FIELDS = RNG.normal(size=(8, 2, 8, 8))


class CustomImageModule(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Dropout(0.3), nn.Conv2d(8, 3, 1)
        )

    def forward(self, x, t, label):
        return self.layers(x + (t + label)[:, None, None, None])


@pytest.fixture(autouse=True)
def _reduce_feature_resolution(monkeypatch):
    monkeypatch.setattr("isofm.nets.backbones.MobileNetBackbone.MIN_SIDE", 32)


@pytest.fixture(autouse=True)
def _allow_pretrained_features_in_short_runs(monkeypatch):
    monkeypatch.setattr("isofm.training.defaults.MIN_PRETRAINED_FEATURES_MINUTES", 0)


@pytest.fixture
def offline(monkeypatch):
    def fail_download():
        raise OSError("no connection")

    monkeypatch.setattr(backbones, "_load_cached", backbones._load_cached.__wrapped__)
    monkeypatch.setattr(backbones, "_get_weights_path", fail_download)


@pytest.fixture(params=["endpoint", "endpoint-custom", "frechet", "frechet-custom", "frechet-field"])
def create_settings(request, create_module, monkeypatch):
    """A factory of the arguments of `train`, for each loss with a built-in network and a user's module."""
    # Within a few updates, the replay buffer then both grows and evicts.
    monkeypatch.setattr(endpoints, "_choose_replay_settings", lambda processor: (16, 1))
    monkeypatch.setattr(endpoints, "REPLAY_BATCHES", 3)
    frechet = {"data": IMAGES, "post_training_loss": "frechet", "post_training": 0.5, "precision": "float32"}
    return {
        "endpoint": dict,
        "endpoint-custom": lambda: {"net": create_module()},
        "frechet": lambda: frechet | {"net": "unet-tiny"},
        "frechet-field": lambda: frechet | {"net": "unet-tiny", "data": FIELDS},
        "frechet-custom": lambda: frechet | {"net": CustomImageModule()},
    }[request.param]


def get_update_counts(run):
    """The optimizer steps of the flow and of the student."""
    tensors = run.read_last_checkpoint().tensors
    return tuple(int(tensors.get(f"{name}.optimizer.step", 0)) for name in ("flow", "student"))


def test_the_loss_is_selected_from_the_data(data):
    losses = [plan(arrays).post_training_loss for arrays in (data, IMAGES, CONDITIONED_IMAGES)]
    assert losses == ["endpoint", "frechet", "frechet"]


def test_invalid_post_training_settings_are_rejected(data):
    with pytest.raises(IsofmError, match="needs images or fields"):
        plan(data, post_training_loss="frechet")
    for settings in ({"recipe": "fm"}, {"post_training": 0}):
        with pytest.raises(IsofmError, match=r"`steps=2`.*no post-training"):
            plan(data, steps=2, **settings)


def test_an_offline_run_falls_back_to_random_features_with_a_warning(run, offline, caplog):
    generator = run.train(IMAGES)
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "Could not download" in warning and "frechet-offline" in warning
    assert [name for name in run.read_metrics()[-1] if "frechet" in name] == ["frechet_random"]
    assert generator.nfe() == 1


def test_a_run_that_began_offline_keeps_its_loss(run, offline, monkeypatch):
    run.train(IMAGES)
    monkeypatch.undo()
    run.train(IMAGES, updates=10, post_training_loss="auto")
    assert plan(IMAGES, run.path).post_training_loss == "frechet-offline"


@pytest.mark.parametrize(("minutes", "expected"), [(3, "frechet-offline"), (5, "frechet")])
def test_a_short_run_uses_random_features(monkeypatch, minutes, expected):
    monkeypatch.undo()
    assert plan(IMAGES, minutes=minutes, device="cpu").post_training_loss == expected


def test_an_explicit_frechet_loss_is_refused_offline(run, offline):
    with pytest.raises(IsofmError, match=r"Could not download.*frechet-offline"):
        run.train(IMAGES, post_training_loss="frechet")
    assert not run.path.exists()


@pytest.mark.parametrize(
    "settings", [{"post_training_loss": "endpoint"}, {"post_training": 0}, {"recipe": "fm"}]
)
def test_other_settings_do_not_load_the_backbone(offline, caplog, settings):
    plan(IMAGES, **settings)
    assert not caplog.messages


def test_resuming_a_frechet_run_offline_raises_a_descriptive_error(run, patch_updates, request):
    patch_updates([5], lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run.train(IMAGES)
    request.getfixturevalue("offline")
    with pytest.raises(IsofmError, match="Could not download"):
        run.train(IMAGES)


@pytest.mark.parametrize("recipe", ["fm", "iso", "map"])
def test_other_recipes_have_one_stage(train, recipe):
    generator = train(recipe=recipe, updates=2)
    assert generator.model.student is None and (generator.nfe(), generator.nfe(3)) == (2, 3)


@pytest.mark.parametrize(("fraction", "expected"), [(0.25, (6, 2)), (0.75, (2, 6))])
def test_post_training_takes_its_fraction_of_the_budget(run, fraction, expected):
    run.train(post_training=fraction)
    assert get_update_counts(run) == expected


def test_a_budget_that_ends_before_post_training_gives_a_usable_flow(run):
    assert run.train(updates=1).nfe() == load(run.path).nfe() == 16


@pytest.mark.parametrize("steps", [1, 3])
def test_the_student_learns_the_endpoints_of_the_flow_at_its_step_count(run, data, steps):
    run.train(data["data"], steps=steps, updates=200, batch_size=64)
    generator = load(run.path, device="cpu")
    assert generator.nfe() == steps
    noise, condition = generator.inputs(500, seed=0)
    with torch.no_grad():
        student, teacher = (generator.create_sampler(count)(noise, condition) for count in (None, 32))
    flow = sample(generator.net, noise, steps, condition=condition)
    assert (student - teacher).norm() < 0.5 * (flow - teacher).norm()


def test_frechet_post_training_supports_several_steps(train):
    assert train(IMAGES, steps=2, updates=4).nfe() == 2


def test_post_training_changes_the_student_and_not_the_flow(run, patch_updates, create_settings):
    at_boundary = {}
    patch_updates([4], lambda _: at_boundary.update(run.read_last_checkpoint().tensors))
    model = run.train(**create_settings()).model
    expected = {name: at_boundary[f"flow.ema.{name}"] for name in model.net.state_dict()}
    assert_close(model.net.state_dict(), expected, rtol=0, atol=0)
    assert any(not torch.equal(weight, expected[name]) for name, weight in model.student.named_parameters())
    assert get_update_counts(run) == (4, 4)


def test_a_run_resumes_bit_for_bit_in_either_stage_and_at_the_boundary(
    run, other_run, patch_updates, create_settings
):
    expected = other_run.train(**create_settings())
    for update in (1, 3, 4, 6):  # pretraining is updates 0 to 3, and a signal lets its update complete
        patch_updates([update], lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run.train(**create_settings())
        assert get_update_counts(run) == (min(update + 1, 4), max(update - 3, 0))
    run.train(**create_settings())
    assert run.read_model_bytes() == other_run.read_model_bytes()
    assert_close(run.read_last_checkpoint().tensors, other_run.read_last_checkpoint().tensors, rtol=0, atol=0)

    net = create_settings().get("net")
    loaded = load(run.path, net=net if isinstance(net, nn.Module) else None, device="cpu")
    for steps in (1, 16):
        np.testing.assert_array_equal(*(each.sample(3, steps=steps, seed=0) for each in (loaded, expected)))


def test_a_signal_during_the_last_update_keeps_the_student(run, patch_updates, expected_model):
    patch_updates([7], lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert run.train().nfe() == 1
    assert run.read_model_bytes() == expected_model


def test_a_slightly_larger_budget_continues_the_student(run, create_settings):
    before = run.train(**create_settings())
    after = run.train(**create_settings(), updates=10)
    assert get_update_counts(run) == (4, 6)
    assert_close(after.net.state_dict(), before.net.state_dict(), rtol=0, atol=0)


def test_a_much_larger_budget_continues_the_flow_and_trains_a_new_student(run, create_settings):
    run.train(**create_settings(), updates=4)
    assert run.train(**create_settings(), updates=12).nfe() == 1
    assert get_update_counts(run) == (4, 6)
    assert run.read_last_checkpoint().header["post_training_start"] == 6


def test_an_extension_resumes_bit_for_bit_in_continued_pretraining(run, other_run, patch_updates):
    for each in (run, other_run):
        each.train()
    other_run.train(updates=24)
    patch_updates([10], lambda _: sys.exit())
    with pytest.raises(SystemExit):
        run.train(updates=24, checkpoint_seconds=1e-9)
    assert get_update_counts(run) == (6, 0) and load(run.path).nfe() == 1
    run.train(updates=24)
    assert run.read_model_bytes() == other_run.read_model_bytes()
