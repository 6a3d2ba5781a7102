"""Tables from training to samples, imputation, scores and export."""

import logging
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest

import isofm
from isofm.cli import main
from isofm.data import read
from isofm.training.step import TrainStep
from isofm.utils.errors import IsofmError

SETTINGS = {"net": "tabular-tiny", "batch_size": 256, "device": "cpu"}


def create_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)

    def hide_cells(values, fraction):
        return np.where(rng.random(row_count) < fraction, np.nan, values)

    return pd.DataFrame(
        {
            "x": x.round(3),
            "y": hide_cells((x + 0.3 * rng.normal(size=row_count)).round(3), 0.3),
            "rare": hide_cells(rng.normal(size=row_count), 0.9),
            "sparse": rng.exponential(50, row_count).round(1) * (rng.random(row_count) > 0.89),
            "sign": np.where(x > 0, "up", "down"),
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    for seed, name in enumerate(["train.csv", "test.csv"]):
        create_frame(3000, seed).to_csv(directory / name, index=False)
    isofm.train(
        directory / "train.csv",
        directory / "run",
        updates=800,
        post_training=0.5,
        post_training_loss="moments",
        **SETTINGS,
    )
    return directory / "run"


def test_samples_have_the_missing_rates_point_masses_and_dependence(run):
    rows = isofm.load(run).sample(5000, seed=0)
    assert rows.dtypes.equals(create_frame(2, 0).dtypes)
    rates = [rows.y.isna().mean(), rows.rare.isna().mean(), (rows["sparse"] == 0).mean()]
    np.testing.assert_allclose(rates, [0.3, 0.9, 0.89], atol=0.03)
    assert ((rows.x > 0) == (rows.sign == "up")).mean() > 0.9 and rows.x.corr(rows.y) > 0.9


def test_imputation_draws_from_the_conditional_distribution(run):
    truth = create_frame(1000, 2).set_axis(range(5, 1005))
    gaps = pd.DataFrame({"note": "kept", "y": np.nan, "x": truth.x})
    filled = isofm.load(run).impute(gaps, seed=0)
    assert filled[["note", "x"]].equals(gaps[["note", "x"]]) and filled.notna().all(axis=None)
    # The true spread is 0.3, and ignoring x gives 1.4. This short run's student only approaches its flow.
    from_flow = isofm.load(run).impute(gaps, steps=16, seed=0)
    assert 0.25 < (from_flow.y - from_flow.x).std() < 0.55 and 0.25 < (filled.y - filled.x).std() < 0.85
    assert (filled.sign == truth.sign).mean() > 0.88
    signs = pl.DataFrame({"sign": ["up", "new", None] * 100}, {"sign": pl.Categorical})
    sampled = isofm.load(run).impute(signs, seed=0)
    assert sampled["sign"][:2].to_list() == ["up", "new"] and sampled["sign"].null_count() == 0
    assert (sampled["x"][::3] > 0).mean() > 0.85


def test_imputation_rejects_a_column_name_that_differs_in_case(run):
    with pytest.raises(isofm.IsofmError, match="column is 'sign', but the table has 'Sign'"):
        isofm.load(run).impute(pd.DataFrame({"x": [1.0], "Sign": ["up"]}))


def test_impute_flag_keeps_the_text_of_known_cells(run, tmp_path):
    (tmp_path / "gaps.csv").write_text("id,x,sign\n007,2.12345670,\n,,\n009,?,down\n")
    main(["sample", str(run), "--impute", str(tmp_path / "gaps.csv"), "--out", str(tmp_path / "out.csv")])
    filled = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert filled.iloc[0, :3].tolist() == ["007", "2.12345670", "up"] and len(filled) == 3
    assert filled.iloc[:, 1:].notna().all(axis=None)


def test_eval_and_report_have_table_metrics_and_column_plots(run, tmp_path):
    (score,) = isofm.evaluate(run, run.parent / "test.csv", training=run.parent / "train.csv", n=300)
    values = score.values
    assert values["column_shapes"] > 0.9 and values["detection"] < 0.7 and values["utility_auc"] > 0.97
    assert values["closer_to_training"] == pytest.approx(0.5, abs=0.1)
    page = isofm.report(run, tmp_path / "report.html", steps=[1], n=10).read_text("utf-8")
    assert "5 of 5 columns" in page and "pair_trends" in page


def test_exported_model_decodes_the_same_values(run, tmp_path):
    runtime, generator = pytest.importorskip("onnxruntime"), isofm.load(run, device="cpu")
    generator.export(tmp_path / "table.onnx")
    inputs = {"noise": generator.inputs(20, seed=0)[0].numpy()}
    (values,) = runtime.InferenceSession(tmp_path / "table.onnx").run(None, inputs)
    np.testing.assert_allclose(values, next(generator.batches(20, seed=0)).examples, atol=2e-3)


def test_text_only_table_is_generated():
    frame = pd.DataFrame({"a": ["x", "y", "y", "y"] * 50, "b": ["p"] * 100 + ["q"] * 100})
    rows = isofm.train(frame, updates=60, recipe="fm", **SETTINGS).sample(2000, steps=16, seed=0)
    np.testing.assert_allclose([(rows.a == "x").mean(), (rows.b == "p").mean()], [0.25, 0.5], atol=0.06)


def test_condition_columns_are_matched_by_name_and_written(run, tmp_path):
    data, out = run.parent / "train.csv", tmp_path / "run"
    generator = isofm.train(data, out, updates=100, recipe="fm", condition_columns=["x"], **SETTINGS)
    (tmp_path / "rows.csv").write_text("other,x\n0,-1.5\n0,1.5\n")
    arguments = ["--condition", str(tmp_path / "rows.csv"), "-n", "200", "--steps", "16"]
    main(["sample", str(out), *arguments, "--out", str(tmp_path / "out.csv")])
    rows = pd.read_csv(tmp_path / "out.csv")
    assert list(rows) == list(create_frame(2, 0))
    np.testing.assert_allclose(rows.groupby("x").y.mean(), [-1.5, 1.5], atol=0.4)
    assert generator.sample(1, condition=pd.DataFrame({"y": [0], "x": [0.5]})).x.tolist() == [0.5]
    with pytest.raises(IsofmError, match="conditioned on column 'x'"):
        generator.impute(pd.DataFrame({"y": [1.0]}))


def test_small_table_stops_early_is_not_copied_and_resumes_exactly(tmp_path, monkeypatch, caplog):
    training, held_out = (
        pd.DataFrame(rows).add_prefix("c") for rows in np.random.default_rng(0).normal(size=(2, 60, 8))
    )
    settings = SETTINGS | {"updates": 240, "post_training": 0.25, "batch_size": 64}
    call_step = TrainStep.__call__

    def copy_run_then_step(step, update, progress):
        if update == 20 and not (tmp_path / "copy").exists():
            shutil.copytree(tmp_path / "run", tmp_path / "copy")
        monkeypatch.setattr(
            step, "config", step.config.model_copy(update={"checkpoint_seconds": 1e9 * (update != 19)})
        )
        return call_step(step, update, progress)

    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "isofm"):
        patch.setattr(TrainStep, "__call__", copy_run_then_step)
        samples = isofm.train(training, tmp_path / "run", **settings).sample(1000, seed=0)
    assert "held-out loss stopped improving" in caplog.text and "'c0': continuous" in caplog.text
    distances = [
        np.linalg.norm(samples.values[:, None] - rows.values, axis=2).min(1) for rows in (training, held_out)
    ]
    assert (distances[0] < distances[1]).mean() < 0.62
    assert isofm.train(training, tmp_path / "copy").sample(1000, seed=0).equals(samples)


def test_fine_tuning_uses_the_parents_columns(run):
    rows = create_frame(200, 3).query("sign == 'up'").iloc[:, ::-1]
    child = isofm.train(rows, init=run, updates=2, device="cpu")
    assert child.schema.table == read(run.parent / "train.csv").schema.table
    with pytest.raises(IsofmError, match="'sign' has the new value 'flat'"):
        isofm.train(rows.assign(sign="flat"), init=run, updates=2)
