import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isofm.data import read, write
from isofm.utils.errors import IsofmError

CAPTIONS = ['a "red", round door', "=un café; très chaud"]


@pytest.fixture
def directory(tmp_path, save_pixels):
    save_pixels("photos/images/a.png", 10)
    save_pixels("photos/images/b.v2.png", 20)
    return tmp_path / "photos"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "metadata.jsonl",
            json.dumps({"file_name": "images/b.v2.png", "text": CAPTIONS[1], "width": 8})
            + "\n\n"
            + json.dumps({"file_name": "./images/a.png", "text": [CAPTIONS[0], "another caption"]}),
        ),
        (
            "metadata.csv",
            'file_name,caption\nimages/a.png,"a ""red"", round door"\nimages/b.v2.png,=un café; très chaud',
        ),
        (
            "images/metadata.csv",
            '\ufeffFile Name; Prompt\r\na.png;"a ""red"", round door"\r\n;\r\n'
            'b.v2.png;"=un café; très chaud"\r\n',
        ),
        (
            "metadata.csv",
            'alt\tfile_name\na "red", round door\timages\\a.png\n=un café; très chaud\timages\\b.v2.png\n',
        ),
    ],
)
def test_captions_are_read_from_metadata_files(directory, name, text):
    (directory / name).write_bytes(text.encode())
    data = read(directory)
    assert data.captions.tolist() == CAPTIONS
    assert data.schema.has_captions and data.labels is None
    assert not read(directory, unconditional=True).schema.has_captions


def test_captions_are_read_from_text_files_and_follow_skipped_images(directory):
    (directory / "images/0.png").write_text("corrupt")
    (directory / "images/0.txt").write_text("skipped")
    (directory / "images/a.png.txt").write_text(CAPTIONS[0] + "\r\n", "utf-8-sig")
    (directory / "images/b.v2.txt").write_text(CAPTIONS[1], "utf-16")
    assert read(directory).captions.tolist() == CAPTIONS
    assert read(directory, layout="format-1").captions is None


def test_bounding_boxes_are_not_captions_and_a_missing_caption_is_empty(directory, caplog):
    (directory / "images/a.txt").write_text("0 0.5 0.5 0.2 1e-2\n")
    assert read(directory).captions is None
    (directory / "images/a.txt").write_text("door")
    assert read(directory).captions.tolist() == ["door", ""]
    assert "1 of the 2 examples have no caption" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.jsonl", '{"file_name": "a.png", "text": "x"}', "relative to that file"),
        ("metadata.jsonl", '{"file_name": "images/a.png"}\n[1]', "Line 2 .* not a JSON object"),
        ("metadata.csv", "file_name,text\nimages/a.png,red, round\n", "Line 2 .*3 cell"),
    ],
)
def test_invalid_metadata_error_names_the_cause(directory, name, text, message):
    (directory / name).write_text(text)
    with pytest.raises(IsofmError, match=message):
        read(directory)


def test_parquet_text_column_is_read_unless_skipped(tmp_path, save_pixels):
    image = {"bytes": save_pixels("a.png").read_bytes(), "path": None}
    table = pa.table({"image": [image] * 2, "url": ["http://a", "http://b"], "text": CAPTIONS})
    pq.write_table(table, path := tmp_path / "data.parquet")
    assert read(path).captions.tolist() == CAPTIONS
    assert read(path, skip_columns=["text"]).captions is None


@pytest.mark.parametrize("name", ["out.npz", "out.parquet", "out"])
def test_captions_labels_and_conditions_round_trip(tmp_path, name):
    images = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    data = read({"images": images, "captions": CAPTIONS, "labels": ["a", "b"], "condition": [0.5, 2]})
    write([data.take([0]), data.take([1])], 2, tmp_path / name)
    assert read(tmp_path / name).compute_fingerprint() == data.compute_fingerprint()


def test_captions_must_be_one_string_for_each_example():
    for captions, message in [([1, 2], r"captions\[0\]"), ("ab", "single string"), (["a"], "has 1 rows")]:
        with pytest.raises(IsofmError, match=message):
            read({"data": np.ones((2, 2)), "captions": captions})
