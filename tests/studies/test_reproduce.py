import json
from dataclasses import replace

import numpy as np
import pytest

from isofm.studies.paper import SCALES
from isofm.studies.reproduce import DataSplits, reproduce
from isofm.studies.runs import Run
from isofm.utils.errors import IsofmError

pytestmark = pytest.mark.usefixtures("stub_plots")


def get_row(table, prefix):
    line = next(line for line in table.splitlines() if line.startswith(prefix))
    return [cell.strip() for cell in line.split("|")[3:-1]]


def test_reduced_study_is_labeled_and_selects_guidance_on_the_validation_split(tmp_path, image_data):
    out = tmp_path / "study"
    page = reproduce(out, data=image_data, scale="smoke").read_text("utf-8")
    assert "A reduced study, not the paper" in page
    assert len(list(out.glob("*conditional*/model.safetensors"))) == 8
    assert {path.stem[7] for path in out.glob("figure-*.png")} == set("123456")
    table = (out / "table.md").read_text("utf-8")
    assert get_row(table, "| conditional | paper")[1] == "2.91x"  # the paper's headline
    assert get_row(table, "| conditional | here, unguided")

    validation = DataSplits.from_source(image_data, SCALES["smoke"]).validation.compute_fingerprint()
    cached = [json.loads(path.read_bytes()) for path in (out / "conditional-iso/scores").iterdir()]
    candidates = [
        entry["score"]
        for entry in cached
        if (entry["protocol"]["reference"], entry["score"]["steps"]) == (validation, 2)
    ]
    best = min(candidates, key=lambda score: score["values"]["fd"])
    assert len(candidates) == 2
    assert f"g {best['guidance']:g}, nfe {best['nfe']}" in get_row(table, "| conditional | Iso-FM")[1]


def test_paper_protocol_reports_the_best_score_for_each_cell(tmp_path, image_data, monkeypatch):
    settings = SCALES["smoke"].settings | {"updates": None, "epochs": 1, "batch_size": 30, "eval_count": 2}
    study = replace(
        SCALES["paper"], settings=settings, toy_updates=1, sample_count=8, guidance_scales=(2.5, 4.5)
    )
    monkeypatch.setitem(SCALES, "paper", study)
    out = tmp_path / "study"
    reproduce(out, data=image_data, scale="paper", features="pixels")
    scores = [line["score"] for line in Run(out / "conditional-fm").metrics if "score" in line]
    distances = [score["values"]["fd"] for score in scores if score["steps"] == 2]
    table = (out / "table.md").read_text("utf-8")
    assert len(distances) == 4
    assert float(get_row(table, "| conditional | FM")[1].split()[0]) == pytest.approx(
        min(distances), rel=0.005
    )
    assert "only the ratios" in table


def test_training_validation_and_test_images_are_disjoint(image_data):
    splits = DataSplits.from_source(image_data, SCALES["cpu"])
    parts = np.concatenate([part.examples for part in (splits.training, splits.validation, splits.test)])
    assert sorted(map(bytes, parts)) == sorted(map(bytes, image_data["images"]))


@pytest.mark.parametrize(
    ("arguments", "message"), [({"scale": "huge"}, "smoke"), ({"data": "moons"}, "labels")]
)
def test_invalid_arguments_are_rejected(tmp_path, arguments, message):
    with pytest.raises(IsofmError, match=message):
        reproduce(tmp_path, **arguments)
