import json
import sys

import numpy as np
import pytest
from PIL import Image

from isofm import IsofmError
from isofm.cli import main

IMAGES = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 1), np.uint8)
IMAGE_SETTINGS = {"net": "unet-tiny", "updates": 4, "post_training": 0.5, "precision": "float32"}


def test_the_callback_receives_losses_scores_and_previews(run):
    records = []
    run.train(IMAGES, callback=records.append, eval_count=1, eval_samples=8, **IMAGE_SETTINGS)
    logged = run.read_metrics()
    assert [r for r in records if "loss" in r] == [r for r in logged if "loss" in r]
    (score,) = (record["score/steps=1/fd"] for record in records if "score/steps=1/fd" in record)
    assert score == logged[-1]["score"]["values"]["fd"]
    assert [r["preview"] for r in records if "preview" in r] == sorted(run.path.glob("previews/*.png")) != []
    # Two updates of 8 images, and two of 2.
    assert [(r["update"], r["epoch"]) for r in logged if "loss" in r] == [(2, 1), (4, 1.25)]


def test_tensorboard_holds_the_logged_losses_and_the_previews(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run.train(IMAGES, tensorboard=True, recipe="fm", net="unet-tiny", updates=2)
    saved = events.EventAccumulator(str(run.path / "tensorboard")).Reload()
    expected = [(record["update"], pytest.approx(record["loss"])) for record in run.read_metrics()]
    assert [(event.step, event.value) for event in saved.Scalars("loss")] == expected
    preview = saved.Images("preview")[-1]
    with Image.open(run.path / "previews/000000002.png") as image:
        assert (preview.step, preview.width, preview.height) == (2, *image.size)


def test_missing_tensorboard_is_reported_before_anything_is_written(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(IsofmError, match=r"\[tensorboard\]"):
        run.train(tensorboard=True)
    assert not run.path.exists()


def test_info_describes_a_run_and_a_model_file(run, capsys, create_module):
    run.train(net=create_module(), eval_count=1, eval_samples=8)
    main(["info", str(run.path), "--json"])
    info = json.loads(capsys.readouterr().out)
    expected = {"shape": [3], "classes": {"0": 20, "1": 20}, "finished": True, "trained_updates": 8}
    assert info.items() >= expected.items()
    assert info["last_score"] == run.read_metrics()[-1]["score"]
    main(["info", str(run.path)])
    assert "steps 1, wasserstein" in capsys.readouterr().out
    main(["info", str(run.path / "model.safetensors")])
    lines = dict(map(str.strip, line.split("  ", 1)) for line in capsys.readouterr().out.splitlines())
    assert (lines["classes"], lines["post trained"], lines.get("finished")) == ("'0', '1'", "yes", None)


def test_info_shows_that_a_run_is_unfinished(interrupted_run, capsys):
    main(["info", str(interrupted_run.path), "--json"])
    info = json.loads(capsys.readouterr().out)
    assert (info["finished"], info["trained_updates"], info["updates"]) == (False, 4, 8)
