import gzip
import hashlib
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from isofm.data import published, read, toys
from isofm.utils.errors import IsofmError

PIXELS = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)


@pytest.fixture
def server_root(tmp_path, monkeypatch):
    """Both publishers' files, with two images each, served on localhost."""
    server_root = tmp_path / "server"
    (batches := server_root / "cifar-10-batches-bin").mkdir(parents=True)
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        records = [bytes([3 + i]) + b"".join(PIXELS[i, ..., c].tobytes() for c in range(3)) for i in (0, 1)]
        (batches / f"{name}.bin").write_bytes(b"".join(records))
    with tarfile.open(server_root / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(batches, batches.name)
    (fashion := server_root / "fashion").mkdir()
    images = struct.pack(">4I", 2051, 2, 32, 32) + PIXELS[..., 0].tobytes()
    (fashion / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (fashion / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I2B", 2049, 2, 9, 0)))

    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=server_root))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(published, "CIFAR_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr(published, "FASHION_URL", f"http://127.0.0.1:{server.server_port}/fashion/")
    for path in server_root.rglob("*.gz"):
        monkeypatch.setitem(published.CHECKSUMS, path.name, hashlib.sha256(path.read_bytes()).hexdigest())
    yield server_root
    server.shutdown()
    server.server_close()


def test_cifar_is_downloaded_once_and_matches_its_directory(server_root):
    data = read("cifar10")
    np.testing.assert_array_equal(data.examples, np.tile(PIXELS, (5, 1, 1, 1)))
    assert [data.schema.classes[label] for label in data.labels[:2]] == ["cat", "deer"]
    (server_root / "cifar-10-binary.tar.gz").unlink()
    assert len(read("cifar10", split="test")) == 2
    assert (
        read(server_root).compute_fingerprint()
        == read(server_root / "cifar-10-batches-bin").compute_fingerprint()
        == data.compute_fingerprint()
    )


def test_other_idx_datasets_do_not_get_fashion_mnist_class_names(server_root):
    data = read("fashion-mnist")
    np.testing.assert_array_equal(data.examples, PIXELS[..., :1])
    assert (data.schema.classes, data.labels.tolist()) == (("0", "9"), [1, 0])
    assert read(server_root / "fashion").compute_fingerprint() == data.compute_fingerprint()


def test_download_and_file_errors_name_the_remedy(server_root):
    (server_root / "cifar-10-binary.tar.gz").write_text("something else")
    with pytest.raises(IsofmError, match="checksum is wrong"):
        read("cifar10")
    with pytest.raises(IsofmError, match=r"Could not download.*t10k.*digits"):
        read("fashion-mnist", split="test")
    with pytest.raises(IsofmError, match=r"t10k.*is missing"):
        read(server_root / "fashion", split="test")
    for path in (
        server_root / "cifar-10-batches-bin/data_batch_2.bin",
        server_root / "fashion/train-images-idx3-ubyte.gz",
    ):
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(IsofmError, match="Download it again"):
            read(path.parent)


def test_digits_are_classifiable_and_splits_are_disjoint():
    train, test = read("digits"), read("digits", split="test")
    assert train.schema.class_counts == (400,) * 10 and len(test) == 1000
    assert not {image.tobytes() for image in train.examples} & {image.tobytes() for image in test.examples}
    means = np.stack([train.examples[train.labels == digit].mean(0) for digit in range(10)])
    nearest = np.square(test.examples[:200, None] - means).sum((2, 3, 4)).argmin(1)
    assert (nearest == test.labels[:200]).mean() > 0.7


@pytest.mark.parametrize("name", toys.TOYS)
def test_toy_splits_are_deterministic_samples_of_one_distribution(name):
    train, test = read(name), read(name, split="test")
    assert train.compute_fingerprint() == read(name).compute_fingerprint() != test.compute_fingerprint()
    np.testing.assert_allclose(train.examples.std(0), test.examples.std(0), rtol=0.05)


def test_rarest_mode_has_one_percent_of_the_points():
    x, y = read("rare-modes").examples.T
    assert ((x > -0.5) & (y < -2.5)).mean() == pytest.approx(0.01, abs=0.003)
