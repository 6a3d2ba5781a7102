"""Applying the calibration of a format-1 model."""

import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn

from isofm.model.calibration import BAND_COUNT, LEVELS, Calibration

CURVES = np.stack([(gain * LEVELS + offset).round().clip(0, 255) for gain, offset in [(1, 0), (0.7, 40)]])


@pytest.mark.parametrize("gains", [None, np.linspace(1.2, 0.6, BAND_COUNT).tolist()])
def test_calibration_matches_a_scipy_filter_followed_by_interpolation(gains):
    x = filtered = np.random.default_rng(0).normal(0, 0.8, (3, 2, 6, 9))  # some values exceed LEVELS
    if gains:
        frequencies = np.hypot(np.arange(6)[:, None] / 6, np.arange(9) / 9)
        response = np.interp(frequencies, np.linspace(0, 1, BAND_COUNT), gains)
        filtered = idctn(response * dctn(x, axes=(2, 3), norm="ortho"), axes=(2, 3), norm="ortho")
    levels = 127.5 * (filtered + 1)
    expected = np.stack([np.interp(levels[:, c], LEVELS, curve) for c, curve in enumerate(CURVES)], 1)

    actual = Calibration(gains=gains, curves=CURVES.tolist())(torch.tensor(x, dtype=torch.float32))
    np.testing.assert_allclose(127.5 * (actual.numpy() + 1), expected, atol=1e-2)


def test_nan_is_propagated():
    calibration = Calibration(gains=None, curves=CURVES.tolist())
    assert calibration(torch.full((1, 2, 8, 8), torch.nan)).isnan().all()
