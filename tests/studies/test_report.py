import re

import numpy as np
import pytest

from isofm.studies import plots
from isofm.studies.report import report
from isofm.studies.runs import group_runs, train_run
from isofm.studies.visualization import project_onto_chords
from isofm.utils.errors import IsofmError


def test_report_is_self_contained_and_escapes_names(tmp_path, tiny_settings):
    data = tmp_path / "R&D's $x^$.npz"
    np.savez(data, data=np.random.default_rng(0).normal(size=(40, 3)), condition=np.arange(40.0)[:, None])
    run = train_run(data, tmp_path / "run", tiny_settings | {"eval_count": 1, "eval_samples": 16})
    page = report([run.path], tmp_path / "report.html", n=16).read_text("utf-8")
    assert "R&amp;D&#39;s $x^$.npz" in page
    assert str(tmp_path) not in page
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * 5


@pytest.fixture
def plot_inputs(monkeypatch, stub_plots):
    """The rows of the sample figure under "samples", and each chart's curves under its x label."""
    inputs = {}
    monkeypatch.setattr(plots, "plot_samples", lambda rows: inputs.update(samples=rows) or b"")
    monkeypatch.setattr(plots, "plot_curves", lambda curves, x, *_, **__: inputs.update({x: curves}) or b"")
    return inputs


@pytest.mark.parametrize(
    ("steps", "panel", "point_counts"),
    [(1, "1 step", {"fm": 3, "fast (1 step)": 2}), (4, "4 steps", {"fm": 3, "fast": 2})],
)
def test_report_shows_the_steps_that_a_post_trained_model_takes(
    tmp_path, tiny_settings, plot_inputs, caplog, steps, panel, point_counts
):
    settings = tiny_settings | {"updates": 6, "eval_count": 3, "eval_samples": 16}
    plain = train_run("moons", tmp_path / "fm", settings | {"recipe": "fm"})
    fast = train_run("moons", tmp_path / "fast", settings | {"steps": steps, "post_training": 0.5})
    page = report([plain.path, fast.path], tmp_path / "report.html", n=16).read_text("utf-8")

    panels = [list(row.samples) for row in plot_inputs["samples"]]
    assert panels == [["data", "1 step", "2 steps", "4 steps"], ["data", panel]]
    assert {curve.label: len(curve.x) for curve in plot_inputs["minutes of training"]} == point_counts
    assert page.count("the paths of its pretrained flow") >= 2
    assert "Taking" not in caplog.text


def test_guided_report_states_the_cost_of_the_pretrained_flow(tmp_path, tiny_settings, plot_inputs, caplog):
    data = {"data": np.random.default_rng(0).normal(size=(40, 2)), "labels": np.arange(40) % 2}
    runs = [
        train_run(data, tmp_path / name, tiny_settings | {"recipe": name}).path for name in ("fm", "fast")
    ]
    page = report(runs, tmp_path / "report.html", data=data, guidance=2, n=16).read_text("utf-8")
    assert list(plot_inputs["samples"][1].samples) == ["data", "16 steps"]
    assert [curve.x for curve in plot_inputs["network evaluations"]] == [[2, 4, 8], [32] * 3]
    assert page.count("(16 steps)") == 3
    assert "euler or adams-bashforth solver" in page
    assert "Taking" not in caplog.text


def test_plots_do_not_parse_labels_as_mathtext():
    assert plots.plot_curves([plots.Curve("$x^$", [1, 2], [[1, 2]])], "$^$", "y", log_y=True)[1:4] == b"PNG"


def test_runs_are_grouped_by_everything_but_their_seed(tmp_path, tiny_settings):
    differences = [{"seed": 0}, {"seed": 1}, {"alpha": 1}]
    runs = [
        train_run("moons", tmp_path / str(i), tiny_settings | {"recipe": "iso"} | d)
        for i, d in enumerate(differences)
    ]
    assert group_runs(runs) == {"iso, alpha=2": runs[:2], "iso, alpha=1": runs[2:]}


def test_invalid_arguments_are_rejected(tmp_path, tiny_settings, image_data):
    run = train_run(image_data, tmp_path / "run", tiny_settings | {"recipe": "fm"})
    with pytest.raises(IsofmError, match="`data`"):
        report([run.path], tmp_path / "report.html")
    with pytest.raises(IsofmError, match="trained run"):
        report([tmp_path], tmp_path / "report.html")
    with pytest.raises(IsofmError, match=r"\.html"):
        report([run.path], run.path / "model.safetensors")


def test_chord_projection_preserves_a_semicircle_in_any_plane():
    angle = np.linspace(0, np.pi, 9)
    semicircle = np.stack([1 - np.cos(angle), np.sin(angle)], -1) / 2
    plane = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 2)))[0]
    np.testing.assert_allclose(
        project_onto_chords((3 + 7 * semicircle @ plane.T)[:, None])[:, 0], semicircle, atol=1e-12
    )


def test_runs_of_different_resolutions_are_rejected(tmp_path, tiny_settings, image_data, stub_plots):
    runs = [
        train_run(image_data, tmp_path / str(size), tiny_settings | {"recipe": "fm", "resolution": size}).path
        for size in (8, 4)
    ]
    options = {"out": tmp_path / "page.html", "data": image_data, "steps": [1], "n": 8, "features": "pixels"}
    with pytest.raises(IsofmError, match="not comparable"):
        report(runs, **options)
    assert report(str(runs[1]), **options).is_file()


def test_only_finished_runs_on_the_same_data_are_seeds_of_one_row(tmp_path, tiny_settings):
    def train_seed(data, seed):
        return train_run(
            data, tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}", settings | {"seed": seed}
        )

    settings = tiny_settings | {"recipe": "fm"}
    named = [train_seed("moons", 0), train_seed("moons", 1), train_seed("gaussians", 2)]
    assert group_runs(named) == {"fm, data=moons": named[:2], "fm, data=gaussians": named[2:]}
    arrays = [train_seed(np.random.default_rng(seed).normal(size=(20, 2)), seed) for seed in (0, 1)]
    assert list(group_runs(arrays)) == [f"fm, data_hash={run.source['fingerprint'][:8]}" for run in arrays]
    assert list(group_runs([named[0], train_seed("moons", 0)])) == ["fm", "fm, run=run-5"]
    named[1].is_finished = False
    assert list(group_runs(named[:2])) == ["fm", "fm, unfinished at update 2"]


def test_a_study_does_not_pass_off_a_longer_run_as_its_own(tmp_path, tiny_settings):
    train_run("moons", tmp_path / "run", tiny_settings | {"updates": 4})
    with pytest.raises(IsofmError, match="larger budget"):
        train_run("moons", tmp_path / "run", tiny_settings)
    assert train_run("moons", tmp_path / "run", tiny_settings, overwrite=True).update_count == 2
