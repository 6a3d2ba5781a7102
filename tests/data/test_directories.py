import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image, ImageOps

from isofm.data import decoding, limits, read
from isofm.utils.errors import IsofmError


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "mes photos d'été"


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def create_solid_image(color, size=(8, 8), mode="RGB"):
    return Image.new(mode, size, color)


def test_every_image_mode_converts_to_the_expected_color(directory):
    cases = {
        "a.PNG": (create_solid_image(100, mode="L"), [100] * 3),
        "b.png": (create_solid_image(257 * 60, mode="I;16"), [60] * 3),
        "c.gif": (create_solid_image((10, 200, 30)).quantize(), [10, 200, 30]),
        "d.png": (create_solid_image((1, 2, 3, 255), mode="RGBA"), [1, 2, 3]),
        "e.png": (create_solid_image((9, 255), mode="LA"), [9] * 3),
        "f.JPG": (create_solid_image((255, 0, 0, 0), mode="CMYK"), [0, 255, 255]),
        "g.tiff": (create_solid_image(0.2, mode="F"), [51] * 3),
        "g2.tiff": (create_solid_image(200, mode="I"), [200] * 3),
        "h.bmp": (create_solid_image(1, mode="1"), [255] * 3),
    }
    for name, (image, _) in cases.items():
        save_image(image, directory / name)
    data = read(directory)
    assert data.labels is None
    np.testing.assert_allclose(data.examples[:, 4, 4], [color for _, color in cases.values()], atol=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_orientation_is_applied(directory, suffix):
    stored = np.zeros((16, 32), np.uint8)
    stored[:, :16] = 255  # a quarter turn clockwise brings the left to the top
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(Image.fromarray(stored), directory / f"a.{suffix}", exif=exif)
    (image,) = read(directory).examples
    assert image.shape[:2] == (32, 16) and image[:14].min() > 240 and image[18:].max() < 15


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(20, 30)], (30, 20)),
        ([(640, 480)], (48, 64)),
        ([(20, 30), (20, 30), (500, 500)], (30, 20)),
        ([(20, 30), (50, 40), (90, 70)], (40, 40)),
        ([(200, 300), (300, 200)], (64, 64)),
    ],
)
def test_default_size_is_inferred_from_image_sizes(directory, sizes, expected):
    for i, size in enumerate(sizes):
        save_image(create_solid_image(0, size, "L"), directory / f"{i}.png")
    assert read(directory).schema.shape == (*expected, 1)


def test_files_and_arrays_use_the_same_center_crop(directory):
    image = np.zeros((16, 64, 3), np.uint8)
    image[:, 12:52] = 200
    save_image(Image.fromarray(image), directory / "a.png")
    assert (read(directory, resolution=8).examples == 200).all()
    assert (
        read(directory, resolution="4x12").compute_fingerprint()
        == read(image[None], resolution="4x12").compute_fingerprint()
    )
    for resolution, message in [("big", "N or HxW"), (0, "N or HxW"), (5000, "limit of 2,048")]:
        with pytest.raises(IsofmError, match=message):
            read(directory, resolution=resolution)


def test_jpeg_draft_mode_matches_a_full_decode(directory):
    coarse = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    save_image(Image.fromarray(coarse).resize((1200, 900)), directory / "a.jpg")
    with Image.open(directory / "a.jpg") as image:
        expected = np.asarray(ImageOps.fit(image, (32, 32), Image.Resampling.LANCZOS), float)
    assert np.abs(read(directory, resolution=32).examples[0] - expected).mean() < 2


def test_files_are_sorted_and_unreadable_files_are_skipped(directory, caplog, monkeypatch):
    monkeypatch.setattr(limits, "FILE_PIXELS", 5000)
    for intensity, name in enumerate(["Zebra/1", "cafe\u0301/B", "cafe\u0301/a", "cafe\u0301/deep/c"]):
        save_image(create_solid_image(intensity, mode="L"), directory / f"{name}.png")
    for name in (".git/x", "Zebra/._1", "__MACOSX/x"):
        save_image(create_solid_image("red"), directory / f"{name}.png")
    save_image(create_solid_image(0, (100, 100)), directory / "Zebra/huge.png")
    save_image(Image.effect_noise((8, 8), 99), directory / "Zebra/truncated.png")
    (directory / "Zebra/truncated.png").write_bytes((directory / "Zebra/truncated.png").read_bytes()[:70])
    (directory / "Zebra/text.jpg").write_text("not an image")
    (directory / "README.txt").write_text("about")
    for _ in ("decoded", "cached"):
        caplog.clear()
        data = read(directory)
        assert data.examples[:, 0, 0, 0].tolist() == [0, 1, 2, 3]
        assert (data.schema.classes, data.labels.tolist()) == (("Zebra", "café"), [0, 1, 1, 1])
        assert all(part in caplog.text for part in ("3 unreadable", "truncated.png", "text.jpg", "huge.png"))


def test_cache_is_used_until_a_file_changes(directory, monkeypatch):
    save_image(create_solid_image("red"), directory / "a.png")
    read(directory)
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "resize_and_crop", None)
        assert read(directory).examples[0, 0, 0].tolist() == [255, 0, 0]
    save_image(create_solid_image("blue", (9, 9)), directory / "a.png")
    assert read(directory).examples[0, 0, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "TEST"), ("training", "testing")])
def test_split_directories_are_not_classes(directory, train, test):
    for name in (f"{train}/cat/1", f"{train}/dog/1", f"{test}/cat/1", "__MACOSX/1"):
        save_image(create_solid_image("red"), directory / f"{name}.png")
    (directory / "annotations").mkdir()
    (directory / "annotations/boxes.json").touch()
    assert read(directory).schema.classes == ("cat", "dog")
    assert len(read(directory, split="test")) == 1


def test_invalid_directory_errors_name_the_cause(directory):
    directory.mkdir()
    with pytest.raises(IsofmError, match="no images"):
        read(directory)
    (directory / "bad.png").touch()
    with pytest.raises(IsofmError, match="None of the 1 image"):
        read(directory)
    save_image(create_solid_image("red"), directory / "cat/1.png")
    with pytest.raises(IsofmError, match=r"'bad\.png'.*`unconditional`"):
        read(directory)
    assert len(read(directory, unconditional=True)) == 1


def write_hub_parquet(path, colors, labels):
    def encode_png(color):
        create_solid_image(color).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    features = {"img": {"_type": "Image"}, "fine": {"_type": "ClassLabel", "names": ["z", "a", "m"]}}
    columns = {
        "img": [{"bytes": color and encode_png(color), "path": "x.png"} for color in colors],
        "fine": labels,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), path
    )


def test_read_accepts_hub_parquet_shards(directory, caplog):
    write_hub_parquet(directory / "data/train-00000-of-00002.parquet", ["red", None], [2, 0])
    write_hub_parquet(directory / "data/train-00001-of-00002.parquet", ["blue"], [1])
    write_hub_parquet(directory / "data/test-00000-of-00001.parquet", ["red", "lime"], [-1, 0])
    data = read(directory)
    assert (data.schema.classes, data.labels.tolist()) == (("z", "a", "m"), [2, 1])
    assert data.examples[:, 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]
    assert "row 2" in caplog.text

    with pytest.raises(IsofmError, match=r"no class in 'fine', first data row 1.*`skip_incomplete`"):
        read(directory, split="test")
    assert len(read(directory, split="test", unconditional=True)) == 2
    assert read(directory, split="test", skip_incomplete=True).examples[:, 0, 0].tolist() == [[0, 255, 0]]
