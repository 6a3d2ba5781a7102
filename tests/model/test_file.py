import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from isofm import IsofmError
from isofm.model.generator import load
from isofm.utils.tensorfile import read_tensors, write_tensors

RNG = np.random.default_rng(0)
LABELS = np.repeat(["cat", "dog", "eel"], [10, 30, 60])
VECTORS = {"data": RNG.normal(50, 10, (100, 3)), "labels": LABELS}
IMAGES = {"images": RNG.integers(256, size=(100, 8, 12, 3), dtype=np.uint8), "labels": LABELS}


@pytest.fixture
def path(create_generator, tmp_path):
    create_generator(VECTORS).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def edit_header(path, edit):
    tensors, header, _ = read_tensors(path)
    edit(header)
    write_tensors(path, tensors, header)


def test_save_and_load_preserve_the_student_and_the_flow(create_generator, tmp_path):
    generator = create_generator(VECTORS, is_two_stage=True, student_times=(0.25, 1))
    generator.save(tmp_path / "saved")
    loaded = load(tmp_path / "saved", device="cpu")
    for steps in (1, 16):
        np.testing.assert_array_equal(*(each.sample(3, steps=steps, seed=0) for each in (loaded, generator)))


@pytest.mark.parametrize("net", ["unet-tiny", "dit-tiny", "mlp-tiny"])
def test_save_and_load_preserve_samples_and_metadata(create_generator, tmp_path, net):
    generator = create_generator(IMAGES, net, supports_guidance=True, times={2: (0, 0.3, 1)})
    generator.save(tmp_path / "saved")
    random_state = torch.get_rng_state()
    loaded = load(tmp_path / "saved", device="cpu")
    np.testing.assert_array_equal(
        loaded.sample(3, seed=0, guidance=2), generator.sample(3, seed=0, guidance=2)
    )
    assert loaded.metadata == generator.metadata
    assert torch.equal(torch.get_rng_state(), random_state)


def test_custom_module_weights_load_into_a_new_instance(create_generator, tmp_path, path):
    class Tied(nn.Module):
        def __init__(self, width=4):
            super().__init__()
            self.first = self.alias = nn.Linear(3, width)
            self.norm, self.last = nn.BatchNorm1d(width), nn.Linear(width, 3)

        def forward(self, x, t, label):
            return self.last(self.norm(self.first(x)))

    generator = create_generator(VECTORS, "custom", Tied())
    generator.save(tmp_path / "custom")
    np.testing.assert_array_equal(
        load(tmp_path / "custom", net=Tied(), device="cpu").sample(3, seed=0), generator.sample(3, seed=0)
    )
    for source, net, message in [
        ("custom", None, "as `net`"),
        ("custom", Tied(5), "not fit"),
        (path, Tied(), "built-in"),
    ]:
        with pytest.raises(IsofmError, match=message):
            load(tmp_path / source, net=net)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header.pop("architecture"), "not an isofm model"),
        (lambda header: header["data"].update(shape=[10**12]), "corrupt.*data"),
        (lambda header: header["architecture"].update(depth=10**9), "corrupt.*architecture.depth"),
        (
            lambda header: header["architecture"].update(width=16_384, depth=256),
            "do not fit",
        ),  # 275 GB if built
        (lambda header: header["architecture"].update(shape=[2**62, 2**62]), "corrupt"),
        (lambda header: header["architecture"].update(family="unet"), "corrupt"),
        (lambda header: header.update(student_times=[0]), "corrupt.*student_times"),
        (lambda header: header.update(student_times=[0, 1]), "do not fit.*student"),
        (lambda header: header.update(times={"2": [0, 1]}), "corrupt"),
        (
            lambda header: header.update(calibrations={"1": {"gains": None, "curves": []}}),
            "one curve for each",
        ),
    ],
)
def test_invalid_metadata_is_rejected(path, edit, message):
    edit_header(path, edit)
    with pytest.raises(IsofmError, match=message):
        load(path)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[3:],
    ],
)
def test_corrupt_file_error_names_the_file(path, corrupt_bytes):
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(IsofmError, match=r"model\.safetensors is corrupt"):
        load(path.parent)


def test_oversized_foreign_and_missing_files_are_rejected(path, monkeypatch):
    monkeypatch.setattr("isofm.model.file.MAX_PARAMETERS", 1000)
    with pytest.raises(IsofmError, match="limit is 1,000"):
        load(path)
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(IsofmError, match="not written by isofm"):
        load(path)
    torch.save({}, path)
    with pytest.raises(IsofmError, match="not written by isofm"):
        load(path)
    with pytest.raises(IsofmError, match="no model at"):
        load(path.parent / "absent")


@pytest.mark.cuda
def test_model_saved_on_cuda_loads_on_cpu(path):
    on_gpu = load(path, device="cuda")
    on_gpu.save(path)
    np.testing.assert_allclose(
        on_gpu.sample(8, seed=0), load(path, device="cpu").sample(8, seed=0), atol=1e-2
    )


@pytest.mark.parametrize(
    ("name", "value"), [("mean", torch.nan), ("high", torch.inf), ("scale", 0), ("scale", -1)]
)
def test_invalid_scaler_statistics_are_rejected(path, name, value):
    tensors, header, _ = read_tensors(path)
    tensors[f"processor.scaler.{name}"][0] = value
    write_tensors(path, tensors, header)
    with pytest.raises(IsofmError, match="corrupt"):
        load(path)
