import hashlib
import pickle

import pooch
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch import nn

from isofm.data import read
from isofm.metrics import networks
from isofm.metrics.distances import frechet
from isofm.metrics.features import load_features
from isofm.utils.errors import IsofmError

CPU = torch.device("cpu")


def create_images(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.fixture
def inception_module():
    return pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")


def save_accepted_weights(content, path, monkeypatch):
    torch.save(content, path)
    monkeypatch.setattr(networks, "INCEPTION_SHA256", pooch.file_hash(path))
    return path


def test_inception_equals_torch_fidelity_with_random_weights(inception_module, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(inception_module, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(inception_module.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        net = inception_module.FeatureExtractorInceptionV3("inception", ["2048"])
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.mul_(6**0.5)  # He initialization, so that the output depends on the input
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_var.uniform_(0.8, 1.2)
            layer.running_mean.normal_(std=0.05)
            layer.bias.normal_(std=0.05)
    # The published file is from an old torch version, and may lack `num_batches_tracked`.
    state_dict = {name: value for name, value in net.state_dict().items() if "num_batches" not in name}
    features = load_features(
        "inception", CPU, save_accepted_weights(state_dict, tmp_path / "net.pth", monkeypatch)
    )

    assert networks.INCEPTION_URL == inception_module.URL_INCEPTION_V3
    outputs = []
    for images in create_images(1, 32, 32, 3), create_images(1, 400, 24, 1):
        (expected,) = net(images.expand(-1, -1, -1, 3).permute(0, 3, 1, 2))
        torch.testing.assert_close(features(images), expected, rtol=1e-4, atol=1e-4)
        outputs.append(expected)
    assert (outputs[0] - outputs[1]).abs().mean() > 0.01


@pytest.mark.usefixtures("inception_module")
def test_inception_weights_cannot_unpickle_arbitrary_objects(monkeypatch, tmp_path):
    path = save_accepted_weights({"fc.weight": tmp_path}, tmp_path / "net.pth", monkeypatch)
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        load_features("inception", CPU, path)


@pytest.mark.usefixtures("inception_module")
def test_invalid_inception_weights_are_rejected(tmp_path):
    torch.save({}, tmp_path / "other.pth")
    with pytest.raises(IsofmError, match="not the standard FID network"):
        load_features("inception", CPU, tmp_path / "other.pth")
    with pytest.raises(IsofmError, match="no weights file"):
        load_features("inception", CPU, tmp_path / "missing.pth")
    with pytest.raises(IsofmError, match="`features='inception'`"):
        load_features("pixels", CPU, tmp_path / "other.pth")


@pytest.mark.usefixtures("inception_module")
def test_download_error_names_the_alternatives(monkeypatch):
    def fail_download(url, known_hash, *_):
        assert known_hash.startswith("6726825d") and len(known_hash) == 64
        raise ConnectionError

    monkeypatch.setattr(pooch, "retrieve", fail_download)
    with pytest.raises(IsofmError, match=r"`weights`.*dinov2.*random.*pixels"):
        load_features("inception", CPU)


def test_dinov2_is_the_class_token_of_the_normalized_image(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    net = transformers.Dinov2Model(config).eval()
    monkeypatch.setattr(transformers.Dinov2Model, "from_pretrained", lambda *_, **__: net)
    monkeypatch.setattr(networks, "supports_bfloat16", lambda _: False)
    images = create_images(2, 224, 224, 3)
    x = (images / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = net(x.permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    torch.testing.assert_close(load_features("dinov2", CPU)(images), expected, rtol=1e-4, atol=1e-4)


def test_random_kernels_match_their_checksum():
    content = b"".join(
        kernel.numpy().astype("<f4").tobytes() for kernel in networks.generate_random_kernels()
    )
    assert hashlib.sha256(content).hexdigest()[:16] == "4c6dd11a40a10bd9"


def test_random_features_detect_blur_noise_and_dropped_classes():
    digits = read("digits")
    indices = torch.randperm(len(digits))[:1700]
    images, labels = torch.tensor(digits.examples)[indices].float(), torch.tensor(digits.labels)[indices]
    features = load_features("random", CPU)
    reference, held_out = features(images[:850].byte()), images[850:]

    def compute_distance(x):
        return frechet(features(torch.as_tensor(x).round().clamp(0, 255).byte()), reference)

    threshold = 2 * compute_distance(held_out)
    blurred = [compute_distance(gaussian_filter(held_out, (0, sigma, sigma, 0))) for sigma in (0.5, 1)]
    noisy = [compute_distance(held_out + sigma * torch.randn_like(held_out)) for sigma in (24, 48)]
    assert threshold < blurred[0] < blurred[1]
    assert threshold < noisy[0] < noisy[1]
    assert threshold < compute_distance(held_out[labels[850:] < 3])
