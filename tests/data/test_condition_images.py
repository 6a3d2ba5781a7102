import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from isofm.data import read, read_condition_image, write
from isofm.data.schema import ConditionImage
from isofm.utils.errors import IsofmError


def sample_pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def create_ramp(height, width):
    """Each pixel's level is its horizontal position as a fraction of the width."""
    return np.tile(np.rint(255 * (np.arange(width) + 0.5) / width).astype(np.uint8), (height, 1))


def test_files_are_paired_by_name_and_unreadable_pairs_are_skipped(tmp_path, save_pixels):
    for level, name in enumerate(["train/cat/1", "train/cat/2", "train/dog/1", "train/dog/2", "test/cat/1"]):
        save_pixels(f"after/{name}.png", level)
        save_pixels(f"before/{name}.bmp", 100 + level)
        save_pixels(f"masks/{name}.png", np.full((4, 4), 1000 + level, np.uint16))
    save_pixels("before/train/cat/0.png")
    (tmp_path / "after/train/cat/1.png").write_text("corrupt")
    (tmp_path / "before/train/dog/1.bmp").write_text("corrupt")
    for _ in ("decoded", "cached"):
        data = read(tmp_path / "after", condition_images=[tmp_path / "masks", tmp_path / "before"])
        assert (data.examples[:, 0, 0, 0].tolist(), data.get_label_names()) == ([1, 3], ["cat", "dog"])
        assert data.condition_images["before"][:, 0, 0, 0].tolist() == [101, 103]
        assert data.condition_images["masks"][:, 0, 0, 0].tolist() == [1001, 1003]
    assert data.schema.condition_images == (
        ConditionImage(name="before", shape=(8, 8, 1), dtype="uint8"),
        ConditionImage(name="masks", shape=(4, 4, 1), dtype="uint16"),
    )


@pytest.mark.parametrize(
    ("source_size", "expected_size"), [((8, 16), (8, 8)), ((128, 256), (16, 16)), ((16, 16), (16, 8))]
)
def test_condition_covers_the_same_region_as_its_example(tmp_path, save_pixels, source_size, expected_size):
    example, condition = create_ramp(32, 64), create_ramp(*source_size)
    save_pixels("after/a.png", example)
    path = save_pixels("before/a.png", condition)
    files = read(tmp_path / "after", condition_images=tmp_path / "before", resolution=16)
    arrays = {"images": example[None], "condition_images": {"before": condition[None]}}
    images = files.condition_images["before"]
    assert images.shape == (1, *expected_size, 1)
    assert read(arrays, resolution=16).compute_fingerprint() == files.compute_fingerprint()
    middle_half = 64 + create_ramp(*expected_size) / 2
    np.testing.assert_allclose(images[0, ..., 0], middle_half, atol=2)
    np.testing.assert_array_equal(read_condition_image(path, files.schema.condition_images[0]), images)


def test_unpaired_ambiguous_and_misaligned_files_are_rejected(tmp_path, save_pixels):
    options = {"condition_images": tmp_path / "data/before"}
    for name in ("a", "b", "before/a"):
        save_pixels(f"data/{name}.png", create_ramp(32, 32))
    with pytest.raises(IsofmError, match=r"no image in 'before', first .*b\.png.*`skip_incomplete`"):
        read(tmp_path / "data", **options)
    assert len(read(tmp_path / "data", skip_incomplete=True, **options)) == 1
    assert len(read(tmp_path / "data", unconditional=True, **options)) == 2
    save_pixels("data/before/b.png", create_ramp(32, 64))
    with pytest.raises(IsofmError, match="cannot be aligned"):
        read(tmp_path / "data", **options)
    for name in ("cat/a", "dog/a"):
        save_pixels(f"classes/{name}.png")
    with pytest.raises(IsofmError, match="pairs with several examples"):
        read(tmp_path / "classes", **options)
    with pytest.raises(IsofmError, match="must be an image directory"):
        read(sample_pixels(2, 8, 8), **options)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((14, 14), (14, 14, 1)),
        ((2, 28, 28), (28, 28, 2)),
        ((7, 7, 3), (7, 7, 3)),
        ((4, 4), None),
        ((9, 64), None),
    ],
)
def test_an_image_shaped_condition_is_a_condition_image(shape, expected):
    arrays = {"images": sample_pixels(3, 28, 28), "condition": np.ones((3, *shape), np.float32)}
    assert [image.shape for image in read(arrays).schema.condition_images] == ([expected] if expected else [])
    assert read(arrays, layout="format-1").schema.condition_size == np.prod(shape)


def test_npz_round_trip_and_read_options(tmp_path):
    mask = sample_pixels(3, 8, 8) > 127
    data = read(
        {"data": sample_pixels(3, 8, 8) / 2, "condition_images": {"mask": mask, "low": mask[:, :4, :4] / 2}}
    )
    np.testing.assert_array_equal(data.condition_images["mask"][..., 0], 255 * mask)
    write([data], 3, tmp_path / "out.npz")
    assert read(tmp_path / "out.npz").compute_fingerprint() == data.compute_fingerprint()
    for options in ({"resolution": "4x8"}, {"unconditional": True}):
        once, twice = (read(source, **options) for source in (tmp_path / "out.npz", data))
        assert (once.schema, once.compute_fingerprint()) == (twice.schema, twice.compute_fingerprint())
    low = read_condition_image(tmp_path / "out.npz", data.schema.condition_images[0])
    np.testing.assert_array_equal(low, data.condition_images["low"])


def test_a_parquet_column_is_a_condition_image(tmp_path, save_pixels):
    columns = {
        name: [{"bytes": save_pixels("a.png", level).read_bytes()}]
        for name, level in [("edges", 1), ("photo", 2)]
    }
    pq.write_table(pa.table(columns), path := tmp_path / "data.parquet")
    data = read(path, condition_images="edges")
    assert (data.examples.max(), data.condition_images["edges"].max()) == (2, 1)
    with pytest.raises(IsofmError, match="`condition_images` or `skip_columns`"):
        read(path)


@pytest.mark.parametrize("channels", [1, 3])
def test_every_form_of_a_sampling_condition_gives_the_same_array(tmp_path, save_pixels, channels):
    images = sample_pixels(2, 16, 24, channels)
    data = read({"images": sample_pixels(2, 16, 24), "condition_images": images}, resolution=8)
    expected, (description,) = data.condition_images["image"], data.schema.condition_images
    paths = [save_pixels(f"conditions/{index}.png", image.squeeze()) for index, image in enumerate(images)]
    channels_first = torch.tensor(images).permute(0, 3, 1, 2)
    for source in (images, images.squeeze(), channels_first, tmp_path / "conditions", paths, expected):
        np.testing.assert_array_equal(read_condition_image(source, description), expected)
    for source in (images[0], channels_first[0], str(paths[0]), Image.fromarray(images[0].squeeze())):
        np.testing.assert_array_equal(read_condition_image(source, description), expected[:1])
    with pytest.raises(IsofmError, match="was uint8 in training, but is float64"):
        read_condition_image(images / 255, description)
