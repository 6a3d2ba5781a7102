import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from isofm.data import read, write
from isofm.data.fields import to_display_images
from isofm.utils.errors import IsofmError


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(
    ("shape", "image_shape"),
    [
        ((28, 28), (28, 28, 1)),
        ((32, 48), (32, 48, 1)),
        ((80, 400), (80, 400, 1)),
        ((2, 8, 12), (8, 12, 2)),
        ((8, 12, 5), (8, 12, 5)),
        ((16, 14), None),
        ((96, 32), None),
        ((3, 4, 4), None),
    ],
)
def test_shape_decides_between_field_and_array(shape, image_shape):
    values = sample_normal(2, *shape).astype(np.float32)
    data = read(values)
    assert data.examples is values and data.schema.kind == ("field" if image_shape else "array")
    assert read(values, layout="array").schema.kind == read(values, layout="format-1").schema.kind == "array"
    schema = read(values, layout="image").schema
    assert schema.kind == "field" and image_shape in (None, schema.image_shape)
    for batch in (values, torch.tensor(values)):
        assert schema.to_channels_last(batch).shape[1:] == schema.image_shape
        np.testing.assert_array_equal(schema.from_channels_last(schema.to_channels_last(batch)), values)


def test_layout_overrides_the_default_or_is_rejected():
    assert read(np.zeros((2, 16, 16), np.uint8), layout="sequence").schema.shape == (16, 16)
    for layout, message in [("sequence", "N x T x C"), ("image", "N x H x W"), ("grid", "must be 'auto'")]:
        with pytest.raises(IsofmError, match=message):
            read(np.ones((2, 5)), layout=layout)


def test_resizing_keeps_layout_units_and_precision():
    ramp = np.tile(np.arange(32) + 0.5, (16, 1))
    data = read(np.stack([1e9 + ramp, -ramp])[None], resolution=8)
    assert data.schema.shape == (2, 8, 8)
    expected = np.arange(9, 24, 2)
    np.testing.assert_allclose(data.examples[0, :, 0], [1e9 + expected, -expected], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("suffix", "dtype", "scale"),
    [("png", "uint16", 4095), ("tif", ">u2", 1023), ("tif", "int32", 255), ("tif", "float32", -1e-3)],
)
def test_files_of_more_than_8_bits_keep_their_values(tmp_path, save_pixels, suffix, dtype, scale):
    values = (np.linspace(0, 1, 64).reshape(8, 8) * scale).astype(dtype)
    save_pixels(f"scans/a.{suffix}", values)
    data = read(tmp_path / "scans")
    assert (data.schema.kind, data.schema.dtype) == ("field", values.dtype.name)
    np.testing.assert_array_equal(data.examples[0, ..., 0], values)
    assert np.ptp(to_display_images(data.examples, data.schema)) == 255


def test_uint16_is_written_as_16_bit_png(tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(4, 8, 8), dtype=np.uint16)
    for name in ("out", "grid.png"):
        write([read(values)], 4, tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / "out").examples[..., 0], values)
    with Image.open(tmp_path / "grid.png") as grid:
        np.testing.assert_array_equal(np.asarray(grid)[8:, :8], values[2])


def test_floats_are_displayed_in_the_training_range_with_channels_side_by_side(tmp_path):
    levels = np.array([[0, -1], [200, 0], [1000, 1]], float)
    data = read(np.tile(levels[..., None, None], (8, 8)))
    write([data.take([1])], 1, tmp_path / "out")
    with Image.open(tmp_path / "out/000000.png") as image:
        assert np.asarray(image).tolist() == [[51] * 8 + [128] * 8] * 8


@pytest.mark.parametrize("shape", [(8, 9), (2, 8, 9), (8, 9, 3)])
def test_tiff_stack_round_trip_is_exact(tmp_path, shape):
    data = read(sample_normal(3, *shape), layout="image")
    write([data.take([0]), data.take([1, 2])], 3, tmp_path / "out.tif")
    stack = read(tmp_path / "out.tif")
    np.testing.assert_array_equal(*(x.schema.to_channels_last(x.examples) for x in (stack, data)))


def test_shrinking_large_photos_suggests_a_vae(tmp_path, save_pixels, caplog):
    pixels = np.zeros((300, 400), np.uint8)
    save_pixels("photos/a.png", pixels)
    for source in (tmp_path / "photos", tmp_path / "photos", pixels[None]):
        caplog.clear()
        read(source)
        assert "`vae=" in caplog.text and "`resolution=256`" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pass_over_a_memory_map_leaves_no_resident_pages(tmp_path):
    def get_resident_kilobytes():
        return int(re.search(r"RssFile:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    np.save(tmp_path / "64-megabytes.npy", np.zeros((1000, 256, 256), np.uint8))
    before = get_resident_kilobytes()
    data = read(tmp_path / "64-megabytes.npy", resolution=256)
    data.compute_fingerprint()
    assert get_resident_kilobytes() - before < 16_000
