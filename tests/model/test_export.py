import json

import numpy as np
import onnxruntime
import pytest

from isofm import IsofmError
from isofm.model import export
from isofm.model.calibration import BAND_COUNT, LEVELS, Calibration

RNG = np.random.default_rng(0)
LABELS = np.arange(50) % 3
CONDITIONS = RNG.normal(200, 50, (50, 2)).astype(np.float32)
CALIBRATION = Calibration(
    gains=np.linspace(1.1, 0.8, BAND_COUNT).tolist(),
    curves=[(0.9 * LEVELS + 10).round().clip(0, 255).tolist()] * 3,
)
STUDENT = {"is_two_stage": True, "student_times": (0.25, 0.625, 1)}


@pytest.mark.parametrize(
    ("net", "arrays", "model_options", "options"),
    [
        (
            "mlp-tiny",
            {"data": RNG.normal(50, 10, (50, 3)), "labels": LABELS, "condition": CONDITIONS},
            {},
            {"guidance": 2},
        ),
        (
            "mlp-tiny",
            {"data": CONDITIONS, "labels": LABELS, "condition": CONDITIONS},
            {"jumps": True},
            {"guidance": 2},
        ),
        ("dit-tiny", {"data": RNG.normal(size=(50, 5, 2)).astype(np.float32)}, {}, {"steps": 1}),
        (
            "unet-tiny",
            {"images": RNG.integers(256, size=(50, 7, 10, 3), dtype=np.uint8)},
            {"calibrations": {1: CALIBRATION}},
            {"steps": 1},
        ),
        ("mlp-tiny", {"data": CONDITIONS, "labels": LABELS, "condition": CONDITIONS}, STUDENT, {}),
        ("mlp-tiny", {"data": CONDITIONS}, {}, {"steps": 3, "solver": "adams-bashforth"}),
    ],
)
def test_onnx_runtime_matches_torch_at_any_batch_size(
    create_generator, tmp_path, capfd, net, arrays, model_options, options
):
    generator = create_generator(
        arrays, net, depth=1, std=0.1, supports_guidance=True, times={2: (0, 0.3, 1)}, **model_options
    )
    generator.bfloat16 = False
    generator.export(tmp_path / "sampler.onnx", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["sampler.onnx"]
    assert capfd.readouterr() == ("", "")
    content = (tmp_path / "sampler.onnx").read_bytes()
    assert b"sampling.py" not in content
    session = onnxruntime.InferenceSession(content)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["isofm"])
    assert tuple(metadata["data"]["classes"]) == generator.schema.classes
    assert metadata["steps"] == options.get("steps", 2)

    for n in (1, 7):
        conditions = {"label": LABELS[:n], "condition": CONDITIONS[:n]} if "labels" in arrays else {}
        noise, _ = generator.inputs(n, seed=0, **conditions)
        (samples,) = session.run(["samples"], {"noise": noise.numpy(), **conditions})
        expected = generator.sample(n, seed=0, **conditions, **options)
        assert (samples.shape, samples.dtype) == (expected.shape, expected.dtype)
        error = np.abs(samples.astype(float) - expected)
        if "images" in arrays:  # a value halfway between two gray levels may round either way
            assert error.max() <= 1 and error.mean() < 5e-3
        else:
            assert error.max() < 1e-3


def test_network_above_the_onnx_size_limit_is_rejected(create_generator, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_BYTES", 1000)
    with pytest.raises(IsofmError, match="an ONNX file holds"):
        create_generator({"data": CONDITIONS}, "mlp-tiny").export(tmp_path / "sampler.onnx")
