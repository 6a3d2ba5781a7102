import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from isofm.objectives import feature_matching
from isofm.objectives.feature_matching import resample_with_jitter


@pytest.fixture(autouse=True)
def _set_resampling_constants(monkeypatch):
    for name, value in {"MAX_SHIFT": 1 / 16, "MAX_ZOOM": 0.1}.items():
        monkeypatch.setattr(feature_matching, name, value)


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [((16, 16), (48, 48)), ((7, 10), (34, 48)), ((1, 1), (48, 48)), ((20, 60), (20, 60))],
)
def test_resampling_without_jitter_is_bilinear_interpolation(size, expected_size):
    images = torch.randn(3, 2, *size)
    expected = F.interpolate(images, expected_size, mode="bilinear")
    assert_close(resample_with_jitter(images, 48, torch.zeros(3)), expected, atol=1e-4, rtol=0)


def test_jitter_matches_grid_sample():
    images, uniform = torch.randn(5, 3, 12, 16), torch.rand(5)
    zoom_y, zoom_x, shift_y, shift_x = (2 * uniform.roll(offset) - 1 for offset in range(4))
    affine = torch.zeros(5, 2, 3)
    affine[:, 0, 0], affine[:, 1, 1] = 1 + 0.1 * zoom_x, 1 + 0.1 * zoom_y
    affine[:, 0, 2], affine[:, 1, 2] = 2 * shift_x / 16, 2 * shift_y / 16  # a side spans -1 to 1
    grid = F.affine_grid(affine, (5, 3, 36, 48), align_corners=False)
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    assert_close(resample_with_jitter(images, 48, 2 * uniform - 1), expected, atol=1e-4, rtol=0)
