import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from isofm.data import read
from isofm.utils.errors import IsofmError


@pytest.fixture
def hub_dataset():
    datasets = pytest.importorskip("datasets")
    columns = {"photo": [Image.new("L", (8, 8), level) for level in (100, 101, 102)], "animal": [1, -1, 0]}
    features = datasets.Features(photo=datasets.Image(), animal=datasets.ClassLabel(names=["dog", "cat"]))
    return datasets.Dataset.from_dict(columns, features)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        *((["1", marker, "0"], None) for marker in ("NA", " ? ", "", "nan", None, np.nan)),
        (np.array([b"1", b"N/A", b"0"]), None),
        (torch.tensor([1, np.nan, 0]), None),
        (np.ma.masked_equal([1, 9, 0], 9), None),
        ([1, -1, 0], ["zero", "one"]),
    ],
)
def test_a_missing_label_is_not_a_class(labels, classes):
    arrays = {"data": np.arange(3.0), "labels": labels, "classes": classes, "captions": ["a", "b", "c"]}
    with pytest.raises(IsofmError, match=r"no label, first data row 2.*`skip_incomplete`"):
        read(arrays)
    data = read(arrays, skip_incomplete=True)
    assert (data.examples.ravel().tolist(), data.captions.tolist()) == ([0, 2], ["a", "c"])
    assert (data.labels.tolist(), len(data.schema.classes)) == ([1, 0], 2)


def test_a_declared_name_is_a_class_and_format_1_has_no_missing_labels():
    arrays = {"data": np.arange(2.0), "labels": ["NA", "none"]}
    assert read(arrays | {"classes": ["NA", "none"]}).schema.classes == ("NA", "none")
    assert read(arrays, layout="format-1").schema.classes == ("NA", "none")


@pytest.mark.parametrize(("column", "options"), [("Label", {}), ("class", {}), ("x", {"label_column": "x"})])
def test_labels_are_read_from_metadata(tmp_path, save_pixels, column, options):
    for level, name in enumerate(["train/a", "train/b", "train/c", "train/unlisted", "test/a"], 100):
        save_pixels(f"photos/{name}.png", level)
    (tmp_path / "photos/train/metadata.csv").write_text(f"file_name,{column}\nc.png,cat\nb.png,NA\na.png,dog")
    with pytest.raises(IsofmError, match=r"2 example\(s\) with no label, first .*b\.png"):
        read(tmp_path / "photos", **options)
    data = read(tmp_path / "photos", skip_incomplete=True, **options)
    assert (data.examples[:, 0, 0, 0].tolist(), data.get_label_names()) == ([100, 102], ["dog", "cat"])
    assert len(read(tmp_path / "photos", split="test", **options)) == 1


def test_hub_datasets_keep_their_class_names(hub_dataset, tmp_path):
    datasets = pytest.importorskip("datasets")
    hub_dataset.to_parquet(tmp_path / "images.parquet")
    table = hub_dataset.remove_columns("photo").add_column("weight", [100.5, 101.5, 102.5])
    table.to_parquet(tmp_path / "table.parquet")
    splits = datasets.DatasetDict(validation=hub_dataset.select([0]), train=hub_dataset)
    images = [hub_dataset, hub_dataset.with_format("torch"), hub_dataset.to_iterable_dataset(), splits]
    for source in [*images, tmp_path / "images.parquet", table, tmp_path / "table.parquet"]:
        options = {"label_column": "animal"} if source in (table, tmp_path / "table.parquet") else {}
        with pytest.raises(IsofmError, match="skip_incomplete"):
            read(source, **options)
        data = read(source, skip_incomplete=True, **options)
        assert data.get_label_names() == ["cat", "dog"]
        assert [int(example.flat[0]) for example in data.examples] == [100, 102]
    assert len(read(splits, split="test")) == 1


def test_shards_with_other_class_names_are_rejected(hub_dataset, tmp_path):
    datasets = pytest.importorskip("datasets")
    hub_dataset.to_parquet(tmp_path / "data/a.parquet")
    hub_dataset.cast_column("animal", datasets.ClassLabel(names=["x", "y"])).to_parquet(
        tmp_path / "data/b.parquet"
    )
    with pytest.raises(IsofmError, match=r"b\.parquet.*a\.parquet.*class names"):
        read(tmp_path / "data")


def test_hive_partitions_are_columns(tmp_path, save_pixels):
    kinds = ["a cat/kitten", "train", None]
    images = [{"bytes": save_pixels("a.png", level).read_bytes()} for level in (100, 101, 102)]
    for name, values, options in [
        ("image", images, {}),
        ("x", [100.5, 101.5, 102.5], {"label_column": "kind"}),
    ]:
        root = tmp_path / "year=2020" / name
        pq.write_to_dataset(pa.table({name: values, "kind": kinds}), root, ["kind"])
        data = read(root, skip_incomplete=True, **options)
        rows = zip(data.get_label_names(), data.examples, strict=True)
        assert {label: int(example.flat[0]) for label, example in rows} == {kinds[0]: 100, kinds[1]: 101}
