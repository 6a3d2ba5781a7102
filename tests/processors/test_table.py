"""What the table processor guarantees for any network output, here standard normal noise."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import kstest

from isofm.data import Dataset, read
from isofm.data.frames import concatenate_to_frame
from isofm.processors import create_processor

ROW_COUNT = 3000


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1500, ROW_COUNT), "D")
    hours, minutes, kind = (rng.integers(0, high, ROW_COUNT) for high in (24, 60, 3))
    low, high = np.sort(rng.normal(size=(2, ROW_COUNT)), 0)
    return pd.DataFrame(
        {
            "lognormal": rng.lognormal(0, 2, ROW_COUNT),
            "sparse": rng.exponential(50, ROW_COUNT) * (rng.random(ROW_COUNT) > 0.89),
            "price": rng.uniform(1, 500, ROW_COUNT).round(2),
            "code": rng.choice([3, 17, 900], ROW_COUNT),
            "store": rng.choice(rng.choice(10**5, 200, replace=False), ROW_COUNT),
            "zip": rng.choice([f"{index * 7:05}" for index in range(300)], ROW_COUNT),
            "kind": np.array(["a", "b", "c"])[kind],
            "signal": np.array([1, 100, 1000])[kind] * rng.normal(1, 0.1, ROW_COUNT),
            "start": start,
            "end": start + pd.to_timedelta(rng.integers(1, 30, ROW_COUNT), "D"),
            "low": low,
            "high": high,
            "day": start[::-1].strftime("%Y%m%d").astype(int),
            "hours": hours,
            "minutes": minutes,
            "total": 60 * hours + minutes,
            "blank": np.nan,
        }
    )


@pytest.fixture(scope="module")
def data(frame):
    return read(frame)


@pytest.fixture(scope="module")
def processor(data):
    return create_processor(data.schema).fit(data)


def decode_noise(processor, known=None):
    noise = torch.randn(ROW_COUNT, *processor.model_shape, generator=torch.Generator().manual_seed(0))
    return concatenate_to_frame(
        [Dataset(processor.decode(noise, known).numpy(), None, None, processor.schema)]
    )


def assert_relations_hold(rows):
    assert (rows.end > rows.start).all() and (rows.high >= rows.low).all()
    assert (rows.total == 60 * rows.hours + rows.minutes).all() and rows.minutes.between(0, 59).all()


def test_any_output_decodes_to_valid_rows(frame, processor):
    rows = decode_noise(processor)
    assert rows.dtypes.equals(frame.dtypes) and rows.blank.isna().all()
    assert (rows.price == rows.price.round(2)).all() and not rows.price.isin(frame.price).all()
    for name in ("code", "store", "zip"):
        assert set(rows[name]) <= set(frame[name])
    assert pd.to_datetime(rows.day.astype(str), format="%Y%m%d", errors="coerce").notna().all()
    assert_relations_hold(rows)
    np.testing.assert_allclose(rows.groupby("kind").signal.mean(), [1, 100, 1000], rtol=0.02)
    assert kstest(np.log(rows.lognormal) / 2, "norm").statistic < 0.05


@pytest.mark.parametrize("names", [["end", "high", "total"], ["start", "low", "hours"], ["total", "minutes"]])
def test_relations_hold_beside_known_cells(frame, data, processor, names):
    known = torch.from_numpy(np.where(frame.columns.isin(names), data.examples, np.nan))
    rows = decode_noise(processor, known)
    assert rows[names].equals(frame[names])
    assert_relations_hold(rows)


def test_training_ranks_are_normal_and_decode_to_the_rows(frame, data, processor):
    examples = torch.tensor(data.examples)
    x, _ = processor.encode_for_training(examples, None, np.random.default_rng(0), masks_cells=False)
    assert max(kstest(ranks, "norm").statistic for ranks in x.T[: len(processor.ranked)]) < 0.03
    exact = frame.columns.isin(["code", "store", "zip", "kind", "hours", "minutes", "total", "blank"])
    np.testing.assert_array_equal(processor.decode(x)[:, exact], examples[:, exact])
    np.testing.assert_allclose(processor.decode(processor.encode(examples)), examples, rtol=1e-2, atol=1e-2)


def test_independent_columns_of_a_small_table_get_no_constraints():
    rng = np.random.default_rng(0)
    columns = {f"n{i}": rng.normal(i, 1, 30) for i in range(20)}
    columns |= {f"c{i}": rng.choice(["a", "b", "c"], 30, p=[0.9, 0.05, 0.05]) for i in range(20)}
    table = read(pd.DataFrame(columns)).schema.table
    assert not table.relations and not table.orderings
    assert all(modes.parent is None for modes in table.modes)


def test_values_with_irregular_counts_become_point_masses():
    counts = {"irregular": np.resize([200, 10, 40], 30), "smooth": np.linspace(50, 117, 30).astype(int)}
    modes = {
        name: read(pd.DataFrame({name: np.arange(30).repeat(repeats)})).schema.table.modes[0]
        for name, repeats in counts.items()
    }
    assert (len(modes["irregular"].masses), len(modes["smooth"].masses)) == (30, 0)
