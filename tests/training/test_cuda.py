"""Training on a GPU, where each update is one CUDA graph."""

import signal

import numpy as np
import pytest
import torch

from isofm.training import loop, step, training_set

pytestmark = pytest.mark.cuda

RNG = np.random.default_rng(0)
IMAGES = {"images": RNG.integers(256, size=(96, 16, 16, 3), dtype=np.uint8), "labels": np.arange(96) % 3}
VECTORS = {"data": RNG.normal(size=(96, 3)), "condition": RNG.normal(size=(96, 2))}
CASES = {
    "vectors": {"data": VECTORS},
    "vectors-two-phases": {"data": VECTORS, "recipe": "iso", "p_iso": 0.5, "accumulate": 2},
    "flow-map": {"data": VECTORS, "recipe": "map", "optimizer": "adamw"},
    "images": {"data": IMAGES, "net": "unet-tiny", "flips": True, "post_training_loss": "frechet"},
}


@pytest.fixture(params=CASES)
def settings(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return {"device": "cuda", "updates": 24, "batch_size": 16, "precision": "float32"} | CASES[request.param]


def get_weights(generator):
    return torch.cat([weight.flatten() for weight in generator.model.parameters()])


def assert_same_training(actual, expected, initial):
    """Atomic additions make a GPU's rounding vary, so the difference is compared with the distance moved."""
    actual, expected, initial = map(get_weights, (actual, expected, initial))
    assert (actual - expected).norm() < 0.02 * (expected - initial).norm()


def test_graphs_train_the_same_model_as_eager_updates(train, settings, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    captured = train(**settings)
    assert len(replays) >= 20
    monkeypatch.setattr(step, "CudaGraphFunction", lambda function, device: function)
    assert_same_training(captured, train(**settings), train(**settings, learning_rate=1e-12))


@pytest.mark.parametrize("update", [5, 19])
def test_an_interrupted_run_resumes_to_the_same_model(run, train, settings, monkeypatch, update):
    expected, calls, call = train(**settings), [], step.TrainStep.__call__

    def interrupt(*arguments):
        calls.append(None)
        if len(calls) == update:
            signal.raise_signal(signal.SIGINT)
        return call(*arguments)

    monkeypatch.setattr(step.TrainStep, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.train(**settings)
    assert_same_training(run.train(**settings), expected, train(**settings, learning_rate=1e-12))


def test_data_on_the_host_trains_the_same_model(train, settings, monkeypatch):
    expected = train(**settings)
    monkeypatch.setattr(training_set, "DEVICE_MEMORY_FRACTION", 0)
    assert_same_training(train(**settings), expected, train(**settings, learning_rate=1e-12))


def test_updates_do_not_synchronize_with_the_host(train, monkeypatch):
    call, checked = step.TrainStep.__call__, []

    def call_without_synchronizing(self, update, progress):
        torch.cuda.set_sync_debug_mode("error" if update > 3 else "default")
        try:
            checked.append(update)
            return call(self, update, progress)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(step.TrainStep, "__call__", call_without_synchronizing)
    updates = 4 * loop.LOG_INTERVAL  # enough for several pools of batches
    train(**CASES["images"], device="cuda", updates=updates, batch_size=256)
    assert len(checked) == updates
