import numpy as np
import pytest
import torch
from PIL import Image

from isofm.data import read, read_condition_image, write
from isofm.processors.segmentation import SegmentationProcessor
from isofm.utils.errors import IsofmError


def create_maps(ids, dtype=np.uint8):
    """(4, 32, 32) maps of 8 x 8 blocks."""
    return np.random.default_rng(0).choice(ids, (4, 4, 4)).repeat(8, 1).repeat(8, 2).astype(dtype)


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [((0, 1, 2, 3), "uint8"), ((0, 7, 26, 33, 255), "uint8"), ((1, 5), "int64"), ((0, 1), "bool")],
)
def test_maps_are_categories_through_resizing_writing_and_the_processor(tmp_path, ids, dtype):
    maps = create_maps(ids, dtype)
    data = read(maps, resolution=12)
    assert (data.schema.kind, data.schema.category_ids, data.schema.dtype) == ("segmentation", ids, dtype)
    np.testing.assert_array_equal(data.examples.squeeze(), maps[:, ::8, ::8].repeat(3, 1).repeat(3, 2))
    processor = SegmentationProcessor(data.schema)
    x = processor.encode(torch.tensor(data.examples))
    assert x.shape[1:] == processor.model_shape == (len(ids), 12, 12)
    np.testing.assert_array_equal(
        processor.decode(x + torch.rand_like(x)).numpy(), data.examples, strict=True
    )
    for name in ("out", "out.npz", "out.parquet"):
        write([read(maps)], 4, tmp_path / name)
        saved = read(tmp_path / name, resolution=12)
        assert saved.schema.category_ids == ids
        np.testing.assert_array_equal(saved.examples.squeeze(), data.examples.squeeze())
    write([data], 4, tmp_path / "grid.png")
    with Image.open(tmp_path / "grid.png") as grid:
        assert len(grid.convert("RGB").getcolors()) == len(ids) and np.unique(grid).tolist() == list(ids)


def test_intensities_are_not_categories():
    dark_gradient = np.tile(np.arange(60, dtype=np.uint8).repeat(4), (2, 32, 1))
    for source in ("digits", dark_gradient, create_maps([0, 255]), create_maps([0, 100, 200])):
        assert read(source).schema.kind == "image"
    for layout in ("image", "format-1"):
        assert read(create_maps([0, 1, 2]), layout=layout).schema.kind == "image"
    with pytest.raises(IsofmError, match="integers from 0 to 255"):
        read(create_maps([0, 0.5], float), layout="segmentation")


def test_rgb_and_palette_files_hold_ids(tmp_path, save_pixels):
    ids = create_maps([0, 1, 2])[0]
    save_pixels("rgb/a.png", np.dstack([ids] * 3))
    image = Image.fromarray(ids)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    (tmp_path / "palette").mkdir()
    image.save(tmp_path / "palette/a.png")
    for data in (read(tmp_path / "rgb"), read(tmp_path / "palette", layout="segmentation")):
        np.testing.assert_array_equal(data.examples, ids[None, ..., None])


def test_a_map_as_a_condition_is_not_interpolated(tmp_path, save_pixels):
    maps = create_maps([0, 5, 10])[:1]
    save_pixels("photos/a.png", 25 * maps[0])
    path = save_pixels("maps/a.png", maps[0])
    files = read(tmp_path / "photos", condition_images=tmp_path / "maps", resolution=12)
    arrays = read({"images": 25 * maps, "condition_images": maps}, resolution=12)
    requests = [read_condition_image(source, *files.schema.condition_images) for source in (path, maps)]
    for images in (files.condition_images["maps"], arrays.condition_images["image"], *requests):
        np.testing.assert_array_equal(images[..., 0], maps[:, ::8, ::8].repeat(3, 1).repeat(3, 2))
