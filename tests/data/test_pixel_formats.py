import struct

import numpy as np
import pytest

from isofm.data import read, write
from isofm.data.reading import match_channels
from isofm.utils.errors import IsofmError


def sample_integers(high, *shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(high, size=shape).astype(dtype)


@pytest.fixture
def icon():
    return np.dstack([np.full((8, 8, 3), 255, np.uint8), sample_integers(256, 8, 8)])


@pytest.mark.parametrize("name", ["out", "out.npz", "out.parquet", "out.tif"])
def test_four_channels_are_read_and_written(tmp_path, icon, name):
    data = read(np.stack([icon, icon[::-1]]).transpose(0, 3, 1, 2))
    write([data], 2, tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name).examples, [icon, icon[::-1]])


def test_resizing_an_array_keeps_the_channels_independent():
    bands = np.broadcast_to(np.uint8([10, 20, 30, 0]), (1, 16, 16, 4))
    assert read(bands, resolution=4).examples[0, 0, 0].tolist() == [10, 20, 30, 0]


def test_a_mixed_directory_logs_its_channel_count(tmp_path, save_pixels, icon, caplog):
    save_pixels("icons/a.png", icon[..., 2:])
    save_pixels("icons/b.png", 100)
    for _ in ("decoded", "cached"):
        caplog.clear()
        data = read(tmp_path / "icons")
        assert "1 transparent, 1 grayscale). Reading all with 4 channel(s)" in caplog.text
    np.testing.assert_array_equal(data.examples, [icon, np.full((8, 8, 4), [100, 100, 100, 255])])
    old = read(tmp_path / "icons", layout="format-1")
    assert old.examples.reshape(2, -1).tolist() == [[255] * 64, [100] * 64]
    np.testing.assert_array_equal(match_channels(data, old.schema).examples, old.examples)
    for index in range(20):
        save_pixels(f"icons/{index}.png", 100)
    assert read(tmp_path / "icons").schema.shape[2] == 3 and "composited on white" in caplog.text


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("has_orientation", [True, False])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_bad_exif_tag_does_not_exclude_an_image(tmp_path, save_pixels, suffix, has_orientation):
    orientation, text_as_resolution = (
        struct.pack("<HHII", 274, 3, 1, 6),
        struct.pack("<HHI4s", 282, 2, 4, b"abc"),
    )
    exif = b"II*\0\x08\0\0\0\x02\0" + orientation + text_as_resolution + bytes(4)
    exif = b"Exif\0\0" + (exif if has_orientation else b"not a TIFF header")
    save_pixels(f"photos/a.{suffix}", np.full((8, 16), 200, np.uint8), exif=exif)
    assert read(tmp_path / "photos").schema.shape[:2] == ((16, 8) if has_orientation else (8, 16))


@pytest.mark.parametrize(
    ("channels", "dtype", "options"),
    [
        (1, "uint16", {"photometric": "miniswhite"}),
        (1, "uint16", {"photometric": "miniswhite", "byteorder": ">"}),
        (1, "uint16", {"photometric": "miniswhite", "compression": "zlib"}),
        (1, "int16", {}),
        (1, "float64", {}),
        (3, "uint16", {"photometric": "rgb"}),
        (3, "uint16", {"photometric": "rgb", "planarconfig": "separate"}),
        (3, "float32", {"photometric": "rgb"}),
        (5, "uint16", {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_tiff_files_keep_their_values_and_sign(tmp_path, channels, dtype, options):
    tifffile = pytest.importorskip("tifffile")
    values = sample_integers(4096, 8, 9, channels, dtype=dtype) - (2000 if dtype == "int16" else 0)
    stored = 65535 - values if options.get("photometric") == "miniswhite" else values
    stored = stored.transpose(2, 0, 1) if options.get("planarconfig") == "separate" else stored.squeeze()
    (tmp_path / "scans").mkdir()
    tifffile.imwrite(tmp_path / "scans/a.tif", stored, **options)
    np.testing.assert_array_equal(read(tmp_path / "scans").examples, [values])


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_16_bit_color_png_keeps_its_values(tmp_path, channels):
    values = sample_integers(4096, 8, 9, channels, dtype=np.uint16)
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/a.png").write_bytes(pytest.importorskip("imagecodecs").png_encode(values))
    np.testing.assert_array_equal(read(tmp_path / "scans").examples, [values])


def test_mixed_bit_depths_are_rejected_where_scaling_would_lose_contrast(tmp_path, save_pixels):
    save_pixels("scans/a.png", 200)
    for name, message in [("b", "bit depth is unknown"), ("c", "2 of uint16, 1 of uint8")]:
        save_pixels(f"scans/{name}.png", sample_integers(4096, 8, 8, dtype=np.uint16))
        with pytest.raises(IsofmError, match=message):
            read(tmp_path / "scans")
