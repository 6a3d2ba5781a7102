import numpy as np
import pytest

from isofm.metrics.evaluation import evaluate
from isofm.metrics.spectrum import compute_band_powers


def create_wave(vertical, horizontal, shape=(16, 16)):
    rows, columns = np.indices(shape) / np.reshape(shape, (2, 1, 1))
    return np.cos(2 * np.pi * (vertical * rows + horizontal * columns))


@pytest.mark.parametrize(
    ("cycles", "shape", "band"), [((0, 1), (16, 16), 0), ((3, 3), (16, 16), 2), ((1, 0), (12, 24), 1)]
)
def test_a_wave_has_half_its_squared_amplitude_in_its_own_band(cycles, shape, band):
    powers = compute_band_powers(100 + 3 * create_wave(*cycles, shape)[None, ..., None])[0, :, 0]
    np.testing.assert_allclose(powers, 4.5 * (np.arange(len(powers)) == band), atol=1e-9)


def test_bands_sum_to_the_variance_of_each_channel():
    fields = np.random.default_rng(0).normal(size=(3, 9, 14, 2)) * [1, 50]
    np.testing.assert_allclose(compute_band_powers(fields).sum(1), fields.var((1, 2)))


@pytest.mark.parametrize("layout", [np.s_[:], np.s_[:, None], np.s_[..., None]], ids=["HW", "CHW", "HWC"])
def test_evaluate_reports_the_power_ratio_of_each_band(layout):
    low, high = np.random.default_rng(0).normal(size=(2, 20, 1, 1))
    real, samples = (low * create_wave(0, 1) + gain * high * create_wave(4, 0) for gain in (1, 0.5))
    (score,) = evaluate(samples[layout], real[layout])
    powers = {name: value for name, value in score.values.items() if name.startswith("power")}
    assert powers == pytest.approx({"power_1": 1, "power_4": 0.25})


def test_fields_in_any_units_have_the_distance_of_the_same_images():
    real, samples = np.random.default_rng(0).integers(0, 256, (2, 30, 8, 8, 1), np.uint8)
    expected = evaluate(samples // 2, real)[0].distance
    assert evaluate(samples // 2 / 10 - 3, real / 10 - 3)[0].distance == pytest.approx(expected)
