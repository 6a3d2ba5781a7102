import numpy as np
import pytest
import torch

from isofm.conditions.vector import VectorEncoder
from isofm.data import read
from isofm.processors.scaling import StandardScaler

RNG = np.random.default_rng(0)
NORMAL, UNIFORM = RNG.normal(size=3000), RNG.random(3000)


def fit_scaler(*columns):
    scaler = StandardScaler(1)
    for values in columns:
        scaler.fit(values[:, None], "data")
    return scaler


def transform(scaler, values):
    return scaler.transform(torch.tensor(values)[:, None])[:, 0].numpy()


def decode_extremes(scaler):
    return scaler.inverse_transform(torch.tensor([[-1e6], [1e6]]), torch.float64)[:, 0].tolist()


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        pytest.param(NORMAL, None, None, id="normal"),
        pytest.param(np.linspace(-5, 5, 3000), None, None, id="rising series"),
        pytest.param(np.linspace(-5, 5, 3000).round(1), None, None, id="rounded series"),
        pytest.param(np.arange(100, 400), 0, None, id="rising count"),
        pytest.param(5 + UNIFORM, 0, None, id="positive"),
        pytest.param(-5 - UNIFORM, None, 0, id="negative"),
        pytest.param(NORMAL.clip(max=2.5), None, 2.5, id="point mass"),
        pytest.param(np.sin(100 * UNIFORM), -1, 1, id="pile-up"),
        pytest.param(np.array([2, 3, 3, 5]), 2, 5, id="ratings"),
        pytest.param((UNIFORM * 4).round() / 2 + 1, 1, 3, id="levels"),
        pytest.param((NORMAL * 20).astype(np.int8), -128, 127, id="dtype"),
    ],
)
def test_decoding_is_bounded_only_where_the_data_shows_a_bound(values, low, high):
    for actual, expected in zip(decode_extremes(fit_scaler(values)), (low, high), strict=True):
        assert abs(actual) > 1e5 if expected is None else actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("size", "count"), [(3000, 1), (3000, 60), (30, 1)])
@pytest.mark.parametrize("outlier", [65535, -9999, 1e20])
def test_outliers_leave_the_other_values_standardized_and_round_trip(size, count, outlier):
    inliers = NORMAL[:size]
    values = np.concatenate([np.full(count, float(outlier)), inliers])
    scaler = fit_scaler(values)
    x = transform(scaler, values)
    np.testing.assert_allclose(x[count:], (inliers - inliers.mean()) / inliers.std(), atol=1e-6)
    assert abs(x[0]) < 10 + np.log(abs(outlier))
    decoded = scaler.inverse_transform(torch.tensor(x)[:, None], torch.float64)[:, 0]
    np.testing.assert_allclose(decoded, values, rtol=1e-5, atol=1e-6)
    assert max(abs(bound) for bound in decode_extremes(scaler) if bound * outlier > 0) <= 2 * abs(outlier)


@pytest.mark.parametrize("values", [UNIFORM * (NORMAL > 2), 1.0 * (NORMAL > 2.5)], ids=["sparse", "flag"])
def test_the_nonzero_values_of_sparse_data_are_not_outliers(values):
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(transform(fit_scaler(values), values), expected, atol=1e-5)


@pytest.mark.parametrize("new", [UNIFORM / 10, UNIFORM + 1, np.full(9, 0.3), np.append(UNIFORM, 65535)])
def test_refitting_keeps_the_map_and_covers_both_ranges(new):
    old = UNIFORM.clip(0.1, 0.9)
    scaler, values = fit_scaler(old, new), np.concatenate([old, new])
    np.testing.assert_array_equal(transform(scaler, old), transform(fit_scaler(old), old))
    x = torch.tensor(transform(scaler, values))[:, None]
    assert x.abs().max() < 25
    np.testing.assert_allclose(scaler.inverse_transform(x, torch.float64)[:, 0], values, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new"),
    [(NORMAL, 1000 * NORMAL), (NORMAL, NORMAL / 1000), (NORMAL, NORMAL + 273), (np.zeros(9), NORMAL / 10)],
)
def test_refitting_replaces_a_map_that_does_not_suit_the_new_values(old, new):
    np.testing.assert_array_equal(transform(fit_scaler(old, new), new), transform(fit_scaler(new), new))


def fit_encoder(condition):
    encoder = VectorEncoder(1)
    encoder.fit(read({"data": NORMAL[:, None], "condition": condition}))
    return encoder


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("center", "noise"), [(0.7, 0), (0.7, 1e-7), (0.7, 1e-5), (0, 1e-7), (1000, 1e-5)])
def test_a_nearly_constant_condition_ignores_a_small_change(center, noise, dtype):
    encoder = fit_encoder((center + noise * NORMAL).astype(dtype))
    assert encoder.encode(torch.tensor([[center + 0.001]], dtype=torch.float64)).tolist() == [[0, 1]]


def test_a_condition_with_a_large_offset_stays_informative_beyond_its_range():
    timestamps = 1.7e9 + 100 * UNIFORM
    encoded = fit_encoder(timestamps).encode(torch.tensor([[1.7e9 + 200]], dtype=torch.float64))
    assert encoded[0, 0] == pytest.approx((1.7e9 + 200 - timestamps.mean()) / timestamps.std())
