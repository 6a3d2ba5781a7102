from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isofm.data import read, write
from isofm.utils.errors import IsofmError


@pytest.fixture
def create_files(tmp_path, save_pixels):
    """Create images and Parquet shards whose one value is their index in `names`."""

    def create(names):
        for index, name in enumerate(names):
            if name.endswith(".png"):
                save_pixels(f"root/{name}", index)
            else:
                (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
                pq.write_table(pa.table({"index": [float(index)]}), path)
        return tmp_path / "root"

    return create


def read_names(root, names, **options):
    examples = read(root, **options).examples
    return sorted(names[int(example.flat[0])] for example in examples)


@pytest.mark.parametrize(
    "layout",
    [
        "mnist-train.parquet mnist-test.parquet",
        "default/partial-train/0000.parquet default/partial-test/0000.parquet",
        "train-00000-of-00002.parquet train-00001-of-00002.parquet validation-00000-of-00001.parquet",
        "data/train-00000-of-00001.parquet data/extra-00000-of-00001.parquet "
        "data/test-00000-of-00001.parquet",
        "train/train-0.parquet test/train-0.parquet",
        "my.training.1.parquet my.dev.parquet my.eval.parquet",
        "data/train/cat/1.png data/train/dog/1.png data/test/cat/1.png",
        "train/cat/1.png train/dog/1.png dev/cat/1.png",
        "seg_train/seg_train/cat/1.png seg_train/seg_train/dog/1.png seg_test/cat/1.png seg_pred/1.png",
        "train/cat/1.png train/dog/1.png test/cat/1.png val/cat/1.png extra/cat/1.png",
        "cat/train/1.png cat/test/1.png dog/train/1.png dog/test/1.png",
        "train2017/1.png val2017/1.png",
        "train_1.png train_2.png test_1.png",
    ],
)
def test_splits_are_those_that_datasets_finds(create_files, layout):
    data_files = pytest.importorskip("datasets.data_files")
    root = create_files(names := layout.split())
    splits = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(str(root)), str(root))
    for split, expected in {
        "train": splits["train"],
        "test": splits.get("test") or splits["validation"],
    }.items():
        assert read_names(root, names, split=split) == sorted(
            Path(file).relative_to(root).as_posix() for file in expected
        )
    assert read(root).schema.classes == (("cat", "dog") if "dog" in layout else ())


@pytest.mark.parametrize(
    ("layout", "classes"),
    [
        ("bus/1.png car/1.png train/1.png", ("bus", "car", "train")),
        ("bullet_train/1.png cat/1.png test_tube/1.png", ("bullet_train", "cat", "test_tube")),
        ("train/bus/1.png train/train/1.png test/train/1.png", ("bus", "train")),
        ("data/train/cat/1.png data/train/dog/1.png", ("cat", "dog")),
        ("train_data/train/cat/1.png train_data/test/dog/1.png", ("cat",)),
        ("archive/cat/1.png archive/dog/deep/1.png", ("cat", "dog")),
        (
            "split=train/kind=cat/1.png split=train/kind=train/1.png split=test/kind=dog/1.png",
            ("cat", "train"),
        ),
        ("NA/1.png EU/1.png", ("EU", "NA")),
    ],
)
def test_classes_are_distinguished_from_splits(create_files, layout, classes):
    assert read(create_files(layout.split())).schema.classes == classes


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("1.png 2.png train/1.png", r"ambiguous: 1 image.*'train/1.png', but 2 belong to none: '1.png'"),
        ("cat/train/1.png cat/test/1.png dog/1.png", "belong to none: 'dog/1.png'"),
        ("train/cat/1.png unlabeled/1.png", "may be the training split, or a class beside 'unlabeled'"),
        ("en/train-00000-of-00001.parquet fr/train-00000-of-00001.parquet", "configurations: 'en', 'fr'"),
        ("a/train/0.parquet a/test/0.parquet b/train/0.parquet", "configurations: 'a', 'b'"),
        ("mnist-train.parquet fashion-train.parquet", "'fashion', 'mnist'"),
    ],
)
def test_ambiguous_directory_error_names_the_cause(create_files, layout, message):
    with pytest.raises(IsofmError, match=message):
        read(create_files(layout.split()))


@pytest.mark.parametrize(
    "layout", ["trainA trainB testA testB", "TrainingSet/a TestSet/a", "trainset valset"]
)
def test_keywords_without_a_separator_are_ambiguous(create_files, layout):
    with pytest.raises(IsofmError, match="may be splits or classes"):
        read(create_files([f"{name}/1.png" for name in layout.split()]))


def test_the_null_partition_is_a_missing_label(create_files):
    root = create_files([f"kind={name}/1.png" for name in ("cat", "dog", "__HIVE_DEFAULT_PARTITION__")])
    assert read(root, skip_incomplete=True).schema.classes == ("cat", "dog")


def test_a_stray_figure_and_unnamed_shards_are_not_ambiguous(create_files, caplog):
    root = create_files(["figure.png", *(f"train/{index}.png" for index in range(10))])
    assert len(read(root)) == 10 and "figure.png" in caplog.text
    create_files(names := ["shards/2023/0.parquet", "shards/2024/0.parquet", "shards/test.parquet"])
    assert read_names(root / "shards", names) == names[:2]


@pytest.mark.parametrize(
    ("layout", "count"),
    [("train/1.png dev/1.png", 2), ("Train/1.png val/1.png", 1), ("a-train.parquet a-test.parquet", 2)],
)
def test_format_1_selects_the_files_that_it_did(create_files, layout, count):
    assert len(read(create_files(layout.split()), layout="format-1")) == count


@pytest.mark.parametrize("labels", [["seg_train", "seg_test"], ["dev", "val"], ["a=1", "a=2"]])
def test_written_classes_are_not_read_as_splits_or_partitions(tmp_path, labels):
    write([read({"images": [[[200]], [[100]]], "labels": labels})], 2, tmp_path / "out")
    assert read(tmp_path / "out").schema.classes == tuple(sorted(labels))
