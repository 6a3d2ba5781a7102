import numpy as np
import pytest


@pytest.fixture
def tiny_settings():
    return {
        "net": "mlp-tiny",
        "updates": 2,
        "batch_size": 8,
        "compile": False,
        "eval_count": 0,
        "device": "cpu",
    }


@pytest.fixture
def image_data():
    rng = np.random.default_rng(0)
    return {"images": rng.integers(0, 256, (60, 8, 8, 1), dtype=np.uint8), "labels": np.arange(60) % 3}


@pytest.fixture
def stub_plots(monkeypatch):
    """Plotting takes most of a tiny study's time, so only the tests of pages do it."""
    for name in ("plot_curves", "plot_samples", "plot_paths"):
        monkeypatch.setattr(f"isofm.studies.plots.{name}", lambda *_, **__: b"")
