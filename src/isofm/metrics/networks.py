"""The feature networks for images. Each extractor maps uint8 (N, H, W, 1 or 3) to features (N, D)."""

import hashlib
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import pooch
import torch
import torch.nn.functional as F
from torch import Tensor

from isofm.data.storage import get_cache_directory
from isofm.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from isofm.processors.alpha import unpack_alpha
from isofm.utils.devices import supports_bfloat16
from isofm.utils.errors import IsofmError, format_parameter, import_optional
from isofm.utils.files import expand_path

INCEPTION_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
    "weights-inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
DINOV2_MODEL = "facebook/dinov2-small"


def load_inception(device: torch.device, weights: str | Path | None) -> Callable[[Tensor], Tensor]:
    """The 2,048 pooled features of the standard FID network. `weights` is a local copy of its file."""
    import torch_fidelity  # it imports torchvision, which takes seconds

    path = (
        _download_inception_weights() if weights is None else _check_inception_weights(expand_path(weights))
    )
    state_dict = torch.load(path, map_location="cpu", weights_only=True)
    # torch-fidelity unpickles its file without `weights_only`, so it gets a copy that holds only tensors.
    with tempfile.TemporaryDirectory() as directory:
        sanitized_path = Path(directory, "inception.pth")
        torch.save(state_dict, sanitized_path)
        net = torch_fidelity.FeatureExtractorInceptionV3(
            "inception", ["2048"], feature_extractor_weights_path=str(sanitized_path)
        )
    net.to(device, memory_format=torch.channels_last)
    return lambda images: net(_to_rgb(images, torch.uint8))[0]


def _download_inception_weights() -> Path:
    try:
        directory = get_cache_directory("weights")
        return Path(pooch.retrieve(INCEPTION_URL, INCEPTION_SHA256, "inception.pth", directory))
    except (OSError, ValueError) as error:  # no connection, or a checksum mismatch
        raise IsofmError(
            f"Could not download the standard FID weights ({type(error).__name__}) from {INCEPTION_URL}\n"
            f"Give that file with {format_parameter('weights')}, or set {format_parameter('features')} to "
            "dinov2, or to random or pixels (no download)."
        ) from error


def _check_inception_weights(path: Path) -> Path:
    if not path.is_file():
        raise IsofmError(f"There is no weights file at {path}. Download it from {INCEPTION_URL}")
    if (checksum := pooch.file_hash(path)) != INCEPTION_SHA256:
        raise IsofmError(
            f"{path} is not the standard FID network: expected a SHA-256 that begins "
            f"{INCEPTION_SHA256[:8]}, got {checksum[:8]}.\nDownload it from {INCEPTION_URL}"
        )
    return path


def load_dinov2(device: torch.device, side: int = 224) -> tuple[Callable[[Tensor], Tensor], str]:
    """The class token of the image resized to `side` pixels, and a hash of the weights and the precision."""
    transformers = import_optional("transformers", "features")
    try:
        net = transformers.Dinov2Model.from_pretrained(DINOV2_MODEL, use_safetensors=True)
    except OSError as error:
        raise IsofmError(
            f"Could not download {DINOV2_MODEL} from the Hugging Face Hub. Check the connection, "
            f"or set {format_parameter('features')} to random or pixels (no download)."
        ) from error
    use_bfloat16 = supports_bfloat16(device)
    digest = hashlib.sha256(bytes([use_bfloat16]))
    for parameter in net.parameters():
        digest.update(parameter.detach().numpy().tobytes())
    net.to(device).eval()
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)[..., None, None]

    def extract_features(images: Tensor) -> Tensor:
        x = F.interpolate(_to_rgb(images) / 255, (side, side), mode="bicubic", antialias=True)
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
            class_token: Tensor = net(pixel_values=(x.clamp(0, 1) - mean) / std).pooler_output
        return class_token

    return extract_features, digest.hexdigest()


def build_random_network(device: torch.device) -> Callable[[Tensor], Tensor]:
    """The pooled activations of four convolutions with fixed random weights: 352 features.

    The first layer measures fine texture, which blur removes and noise adds; later layers measure shapes.
    """
    kernels = [kernel.to(device) for kernel in generate_random_kernels()]

    def extract_features(images: Tensor) -> Tensor:
        x = F.pad(_to_rgb(images) / 127.5 - 1, (1, 1, 1, 1), mode="replicate")
        x = F.conv2d(x, kernels[0]).relu_()
        activations = [F.adaptive_avg_pool2d(x, 2).flatten(1)]
        for kernel in kernels[1:]:
            x = F.conv2d(x, kernel, stride=2, padding=1).relu_()
            activations.append(x.mean((2, 3)))
        # The square root weights low-contrast texture more. The factor gives about unit scale.
        return 4 * torch.cat(activations, 1).sqrt()

    return extract_features


def generate_random_kernels() -> list[Tensor]:
    """Weights derived from a hash, which unlike an RNG stream is the same on every version and platform."""
    kernels = []
    for layer, (in_channels, out_channels) in enumerate(pairwise((3, 32, 32, 64, 128))):
        shape = (out_channels, in_channels, 3, 3)
        stream = hashlib.shake_256(f"isofm random features {layer}".encode())
        values = list(stream.digest(out_channels * in_channels * 9))
        kernel = torch.tensor(values, dtype=torch.float64).view(shape) - 127.5
        if layer == 0:  # 24 channels respond only to edges, and the other 8 to color too
            kernel[:24] -= kernel[:24].mean((2, 3), keepdim=True)
        else:  # inputs are nonnegative, so a kernel with a negative mean would give a dead ReLU
            kernel -= kernel.mean((1, 2, 3), keepdim=True)
        kernels.append((kernel * (6 / (9 * in_channels)) ** 0.5 / 127.5).float())
    return kernels


def _to_rgb(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """(N, H, W, C) -> (N, 3, H, W or 2W) of `dtype`, in 0..255."""
    return unpack_alpha(images.permute(0, 3, 1, 2)).expand(-1, 3, -1, -1).to(dtype)
