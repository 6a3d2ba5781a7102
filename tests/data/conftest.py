import logging

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def _capture_info_messages(caplog):
    caplog.set_level(logging.INFO, "isofm")


@pytest.fixture
def save_pixels(tmp_path):
    """Save an array, or an 8 x 8 image of one gray level, under `tmp_path`."""

    def save(name, pixels=0, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.full((8, 8), pixels, np.uint8) if isinstance(pixels, int) else pixels
        Image.fromarray(pixels).save(path, **options)
        return path

    return save
