import csv
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from isofm.data import read, write
from isofm.data.images import make_grid
from isofm.utils.errors import IsofmError

SPECIAL_CLASS_NAMES = [
    "../up",
    "/root",
    "a\\b",
    ".hidden",
    "=1+1",
    "'=x",
    "@SUM(A1)",
    "-1",
    "CON",
    "Cat",
    "cat",
    "5%2F",
]
SPECIAL_CLASS_NAMES += ["..", "train", "Training", "a,b;c", 'say "x"', "two\nlines", "\x1b[31m", "日本"]


def create_image_dataset(labels, **extra_arrays):
    pixels = np.random.default_rng(0).integers(256, size=(len(labels), 8, 6, 3), dtype=np.uint8)
    return read({"images": pixels, "labels": labels, **extra_arrays})


def get_sorted_rows(data):
    rows = zip(data.labels, data.examples, strict=True)
    return sorted((data.schema.classes[label], example.tobytes()) for label, example in rows)


@pytest.mark.parametrize("name", ["out.npz", "out.parquet", "out", "guidance-2.5"])
def test_image_round_trip_preserves_classes(tmp_path, name):
    data = create_image_dataset(SPECIAL_CLASS_NAMES)
    write([data.take(slice(5)), data.take(slice(5, None))], len(data), tmp_path / "inside" / name)
    assert get_sorted_rows(read(tmp_path / "inside" / name)) == get_sorted_rows(data)
    assert [path.name for path in (tmp_path / "inside").iterdir()] == [name]


def test_class_directory_names_are_unique_ignoring_case(tmp_path):
    write([create_image_dataset(SPECIAL_CLASS_NAMES)], len(SPECIAL_CLASS_NAMES), tmp_path / "out")
    names = {path.name.lower() for path in (tmp_path / "out").iterdir()}
    assert len(names) == len(SPECIAL_CLASS_NAMES) and "con" not in names


@given(
    st.lists(st.sampled_from(SPECIAL_CLASS_NAMES), min_size=1, max_size=6),
    st.sampled_from([".csv", ".parquet"]),
)
def test_table_round_trip_preserves_classes(labels, suffix):
    data = read({"data": np.random.default_rng(0).normal(size=(len(labels), 2)), "labels": labels})
    with tempfile.TemporaryDirectory() as directory:
        write([data], len(data), path := Path(directory, "out" + suffix))
        assert get_sorted_rows(read(path, label_column="label")) == get_sorted_rows(data)


def test_csv_output_escapes_formulas(tmp_path):
    write(
        [read({"data": np.ones((len(SPECIAL_CLASS_NAMES), 1)), "labels": SPECIAL_CLASS_NAMES})],
        len(SPECIAL_CLASS_NAMES),
        tmp_path / "out.csv",
    )
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        assert [label for _, label in csv.reader(file) if label[0] in "=+-@"] == ["-1"]


@pytest.mark.parametrize(
    ("labels", "extra_arrays"),
    [([30, 4, 7], {}), (["b", "a", "c"], {}), ([2, 0, 1], {"classes": ["3", "1", "2"]})],
)
def test_npz_stores_original_labels_and_all_classes(tmp_path, labels, extra_arrays):
    data = create_image_dataset(labels, condition=[0.5, 1.5, 2.5], **extra_arrays)
    write([data.take([0]), data.take([1])], 2, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["labels"].tolist() == labels[:2] and saved["condition"].tolist() == [[0.5], [1.5]]
        np.testing.assert_array_equal(saved["images"], data.examples[:2])
    assert read(tmp_path / "out.npz").compute_fingerprint() == data.take([0, 1]).compute_fingerprint()


def test_npy_and_png_grid_contain_the_examples(tmp_path):
    data = create_image_dataset([0] * 5)
    write([data], 5, tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), data.examples)
    write([data], 5, tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as grid:
        np.testing.assert_array_equal(np.asarray(grid)[8:, 6:12], data.examples[4])
    assert make_grid(data.examples[..., :1], columns=5).size == (30, 8)


@pytest.mark.parametrize("name", ["out.npz", "out.npy", "out.parquet", "out.png", "out"])
def test_failed_write_preserves_existing_files(tmp_path, name):
    before = {tmp_path / "o" / name: b"earlier"} if "." in name else {}
    (tmp_path / "o").mkdir()
    for path, content in before.items():
        path.write_bytes(content)
    with pytest.raises(IsofmError, match="Expected 3 rows"):
        write([create_image_dataset([0, 1])], 3, tmp_path / "o" / name, overwrite=True)
    assert {path: path.read_bytes() for path in (tmp_path / "o").rglob("*") if path.is_file()} == before


def test_invalid_output_errors_name_the_cause(tmp_path):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / "000000.png").write_text("original")
    for data, count, name, message in [
        (create_image_dataset([0]), 1, "existing", "not an empty directory"),
        (create_image_dataset([0]), 1, "out.jpg", r"Choose from \.npz"),
        (create_image_dataset([0]), 10**7, "out.png", "pixels in one grid"),
        (read(np.ones((1, 2, 3))), 1, "out.csv", r"shape \(2, 3\) as \.csv"),
    ]:
        with pytest.raises(IsofmError, match=message):
            write([data], count, tmp_path / name)
    assert (tmp_path / "existing" / "000000.png").read_text() == "original"
