import json

import numpy as np
import pytest

from isofm.metrics.evaluation import evaluate
from isofm.studies.compare import compare
from isofm.studies.runs import Run
from isofm.utils.errors import IsofmError

pytestmark = pytest.mark.usefixtures("stub_plots")


def read_results(out):
    return json.loads((out / "results.json").read_bytes())


def test_sweep_trains_one_baseline_and_reports_mean_and_std_over_seeds(tmp_path, tiny_settings):
    out = tmp_path / "study"
    compare(
        "moons",
        out,
        recipes=["fm", "iso"],
        sweep={"strength": ["4", 4.0, 12]},
        seeds=2,
        steps=[2],
        n=32,
        **tiny_settings,
    )
    results = read_results(out)
    assert [row[0] for row in results["rows"]] == ["fm", "iso, strength=4", "iso, strength=12"]
    assert not Run(out / "fm_seed=1").config.strength
    assert Run(out / "iso_strength=12_seed=1").config.strength == 12
    expected = [evaluate(out / f"fm_seed={seed}", "moons", steps=2, n=32)[0].distance for seed in (0, 1)]
    mean, std = map(float, results["rows"][0][1].split(" ± "))
    assert mean == pytest.approx(np.mean(expected), rel=0.005)
    assert std == pytest.approx(np.std(expected, ddof=1), rel=0.05)
    assert "training data" not in results["protocol"]


def test_default_recipes_get_only_applicable_settings_and_learned_guidance_is_reported(
    tmp_path, tiny_settings, image_data
):
    compare(
        image_data,
        tmp_path / "study",
        sweep={"alpha": [1]},
        steps=[1],
        n=16,
        features="pixels",
        post_training=0,
        learned_guidance=2,
        **tiny_settings,
    )
    results = read_results(tmp_path / "study")
    assert [row[0] for row in results["rows"]] == ["fm", "iso, alpha=1", "fast, alpha=1"]
    assert "No guidance while sampling. fm" in results["protocol"]
    assert "fast, alpha=1 learned guidance" in results["protocol"]


def test_post_training_settings_apply_only_to_post_trained_variants(tmp_path, tiny_settings):
    out, sweep = tmp_path / "study", {"post_training": [0, 0.5], "steps": ["1", "2"]}
    compare("moons", out, sweep=sweep, steps=[1, 4], n=16, **tiny_settings)
    results = read_results(out)
    taken = {run["label"]: [(s["steps"], s["nfe"]) for s in run["scores"]] for run in results["runs"]}
    assert taken == {
        "fm": [(1, 1), (4, 4)],
        "iso": [(1, 1), (4, 4)],
        "fast, post_training=0": [(1, 1), (4, 4)],
        "fast, post_training=0.5, steps=1": [(1, 1), (4, 1)],
        "fast, post_training=0.5, steps=2": [(1, 2), (4, 2)],
    }
    assert [cell.partition(" ")[2] for cell in results["rows"][3][1:3]] == ["", "(1 step)"]
    assert "steps=2 is post-trained for 2 steps." in results["protocol"]


def test_config_file_sets_the_post_trained_step_count(tmp_path, tiny_settings):
    out, config = tmp_path / "study", tmp_path / "config.toml"
    config.write_text("steps = 2")
    compare("moons", out, recipes=["fm", "fast"], steps=[4], n=16, config=config, **tiny_settings)
    assert [run["scores"][0]["nfe"] for run in read_results(out)["runs"]] == [4, 2]


def test_scores_are_cached_until_the_model_or_the_features_change(
    tmp_path, tiny_settings, image_data, monkeypatch
):
    out, calls = tmp_path / "study", []
    monkeypatch.setattr(
        "isofm.studies.scorer.evaluate", lambda *args, **kw: calls.append(1) or evaluate(*args, **kw)
    )

    def compute_distance(scale):
        features = lambda images: scale * images.flatten(1)[:, :4].float()  # noqa: E731
        compare(image_data, out, recipes="fm", steps=[1], n=16, features=features, **tiny_settings)
        return read_results(out)["runs"][0]["scores"][0]["values"]["fd"]

    first = compute_distance(1)
    assert (compute_distance(1), len(calls)) == (first, 1)
    assert compute_distance(2) == pytest.approx(4 * first)  # another function of the same name
    tiny_settings["updates"] = 4  # a longer budget extends the run
    assert compute_distance(1) != first


def test_report_states_when_the_reference_is_the_training_data(tmp_path, tiny_settings, image_data):
    def write_report(**options):
        return compare(
            image_data, tmp_path / "study", recipes=["fm"], steps=[1], n=16, **tiny_settings, **options
        )

    assert "Those are the training data" in write_report().read_text("utf-8")
    other = write_report(reference={"images": 255 - image_data["images"][:40]}).read_text("utf-8")
    assert "Those are the training data" not in other
    assert "against 40 examples" in other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sweep": {"strenght": [1]}}, "strength"),
        ({"sweep": {"p_iso": [0.5, 7]}}, "p.iso"),
        ({"sweep": {"seed": [1, 2]}}, "`seeds`"),
        ({"sweep": {"resolution": [4, 8]}}, "changes the data"),
        ({"n": 1}, "at least 2"),
        ({"sweep": {"alpha": []}}, "list of values"),
        ({"recipes": ["fm", "isso"]}, "isso"),
        ({"sweep": {"net": ["mlp-tiny", "unet-s"]}}, "does not suit"),
        ({"seeds": 0}, "`seeds`"),
        ({"steps": [0]}, "`steps`"),
        ({"features": "random"}, "for images"),
        ({"reference": "digits"}, "shape"),
        ({"guidance": 2}, "labels"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(tmp_path, tiny_settings, arguments, message):
    with pytest.raises(IsofmError, match=message):
        compare("moons", tmp_path / "study", **tiny_settings | arguments)
    assert not (tmp_path / "study").exists()
