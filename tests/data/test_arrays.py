import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from isofm.data import Schema, npz, read, storage, write
from isofm.utils.errors import IsofmError


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        ([10, 2, 10], ("2", "10"), [1, 0, 1]),
        (["dog", "cat", "dog"], ("cat", "dog"), [1, 0, 1]),
        ([b"dog", b"cat", b"dog"], ("cat", "dog"), [1, 0, 1]),
        ([[1.0], [-1.0], [1.0]], ("-1", "1"), [1, 0, 1]),
        ([7, 7, 7], ("7",), [0, 0, 0]),
    ],
)
def test_labels_are_converted_to_indices(labels, classes, indices):
    data = read({"data": sample_normal(3, 2), "labels": labels})
    assert (data.schema.classes, data.labels.tolist()) == (classes, indices)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.array([[0, 1], [2, np.nan]]), r"data\[1, 1\] is NaN"),
        ({"data": sample_normal(2, 1), "condition": [0, np.inf]}, r"condition\[1, 0\] is infinite"),
        (np.zeros((0, 3)), "no examples"),
        (np.zeros((2, 2), complex), "complex128"),
        ([[1, 2], [3]], "differ in shape"),
        ({"x": sample_normal(2, 2)}, "keys are: 'x'"),
        ({"images": np.ones((2, 64))}, r"Images must be N x H x W.*\(2, 64\)"),
        ({"data": sample_normal(3, 2), "labels": [0, 1]}, "3 examples, but `labels` has 2"),
        ({"data": sample_normal(2, 2), "labels": [0, 0.5]}, "`condition`"),
        ({"data": sample_normal(2, 2), "labels": np.eye(2)}, "one-hot"),
        ({"data": sample_normal(2, 2), "labels": [0, 2], "classes": ["a", "b"]}, "'2' is not among"),
        (np.broadcast_to(0.0, (10**6, 10**6 + 1)), "limit of 1,000,000"),
        ({"data": sample_normal(100_001, 1), "labels": np.arange(100_001)}, "limit of 100,000"),
        ("cifar-10", "Did you mean 'cifar10'"),
        (object(), "type object"),
    ],
)
def test_invalid_source_error_names_the_cause(source, message):
    with pytest.raises(IsofmError, match=message):
        read(source)


@pytest.mark.parametrize(
    "change", [{"shape": [10**6, 10**6, 3]}, {"classes": ["a"]}, {"dtype": "load"}, {"kind": "table"}]
)
def test_schema_rejects_invalid_fields(change):
    with pytest.raises(ValueError):
        Schema.model_validate({"kind": "image", "shape": [8, 8, 3], "dtype": "uint8"} | change)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_large_files_are_memory_mapped(tmp_path, monkeypatch, save, order):
    monkeypatch.setattr(npz, "MMAP_THRESHOLD_BYTES", 0)
    values = np.asarray(sample_normal(20, 3, 5), order=order)
    save(tmp_path / "x", values)
    data = read(next(tmp_path.glob("x.*")))
    assert isinstance(data.examples, np.memmap) and isinstance(data.take(slice(5)).examples, np.memmap)
    np.testing.assert_array_equal(data.examples, values)


def test_peak_memory_is_independent_of_file_size(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_VALUES", 10_000)
    batch = read(sample_normal(1000, 100))
    tracemalloc.start()
    write([batch] * 40, 40_000, tmp_path / "32-megabytes.npz")
    read(tmp_path / "32-megabytes.npz").compute_fingerprint()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6


def test_pickled_and_corrupt_files_are_rejected(tmp_path):
    np.savez(tmp_path / "pickle.npz", data=np.array([{}, {}]))
    with pytest.raises(IsofmError, match="pickled"):
        read(tmp_path / "pickle.npz")

    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(tmp_path / "oversized-header.npz", "w") as archive:
        archive.writestr("data.npy", header.getvalue())
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "pickle.npz").read_bytes()[:100])
    (tmp_path / "empty.npy").touch()
    for name in ("oversized-header.npz", "truncated.npz", "empty.npy"):
        with pytest.raises(IsofmError, match="corrupt"):
            read(tmp_path / name)


def test_fingerprint_depends_on_examples_labels_and_condition():
    source_arrays = {
        "data": sample_normal(4, 2),
        "labels": np.array([0, 1, 0, 1]),
        "condition": sample_normal(4, 1),
    }
    changed = [source_arrays | {key: value[::-1]} for key, value in source_arrays.items()]
    assert len({read(source).compute_fingerprint() for source in [source_arrays, *changed]}) == 4


def test_channels_first_and_channels_last_images_are_equal():
    images = (np.arange(4 * 8 * 10 * 3) % 256).astype(np.uint8).reshape(4, 8, 10, 3)
    data = read(torch.tensor(images).permute(0, 3, 1, 2))
    assert data.compute_fingerprint() == read({"images": images.astype(int)}).compute_fingerprint()


def test_read_accepts_torch_datasets():
    x, y, c = torch.randn(6, 3), torch.tensor([5, 9] * 3), torch.randn(6, 2)
    expected = read({"data": x, "labels": y, "condition": c}).compute_fingerprint()
    assert read(torch.utils.data.TensorDataset(x, y, c)).compute_fingerprint() == expected

    class StreamingDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"data": x[i], "label": int(y[i]), "condition": c[i]} for i in range(6))

    assert read(StreamingDataset()).compute_fingerprint() == expected

    class ImageDataset(torch.utils.data.Dataset):
        classes = ("red", "blue")

        def __len__(self):
            return 2

        def __getitem__(self, i):
            return Image.new("RGB", (20 + i, 30), self.classes[i]), i

    data = read(ImageDataset(), resolution=4)
    assert data.schema.classes == ("red", "blue")
    assert data.examples[:, 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]
    with pytest.raises(IsofmError, match=r"Item 1 is float32 of shape \(3,\)"):
        read(torch.utils.data.Subset([torch.zeros(2), torch.zeros(3)], [0, 1]))


def test_single_pass_iterable_keeps_all_items_and_logs_unused_keys(caplog):
    rows = sample_normal(5, 3)
    items = ({"data": row, "target": 1} for row in rows)

    class SinglePassDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            return items

    np.testing.assert_array_equal(read(SinglePassDataset()).examples, rows)
    assert "'target'" in caplog.text


def test_read_options_apply_to_an_existing_dataset():
    images = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    arrays = {"images": images, "labels": [0, 1, 0, 1], "condition": sample_normal(4, 2)}
    once, twice = (read(source, unconditional=True, resolution=4) for source in (arrays, read(arrays)))
    assert (twice.schema, twice.compute_fingerprint()) == (once.schema, once.compute_fingerprint())
