"""The frozen networks in whose features images are post-trained. None of them ever scores a model."""

import copy
import math
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.processors.alpha import unpack_alpha

MODEL_ID = "timm/mobilenetv3_large_100.ra_in1k"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """Grids (B, C, H, W) in model space -> feature maps (B, channels, h, w) at several scales."""

    MIN_SIDE: ClassVar[int]
    """Smaller images should be enlarged to this longer side."""
    JITTER: ClassVar[float]
    """The amplitude of the random shift and zoom that it needs, from 0 to 1."""
    WHITENING: ClassVar[float]
    """The `whitening` of `FrechetLoss` that suits its features."""
    WEIGHT: ClassVar[float]
    """The norm of its loss's gradient at the image, relative to the other backbone's."""


class MobileNetBackbone(Backbone):
    """Four stages of MobileNetV3-large, pretrained on ImageNet, for 1, 3 or 4 channels in about [-1, 1].

    Construction may download its weights.
    """

    MIN_SIDE, JITTER, WHITENING, WEIGHT = 96, 1.0, 0.75, 1.0

    def __init__(self) -> None:
        import timm  # it takes seconds

        super().__init__()
        net: Any = timm.create_model(
            MODEL_ID.removeprefix("timm/"), checkpoint_path=_get_weights_path()
        ).eval()
        _fold_batch_norms(net)
        blocks = net.blocks
        self.stem = nn.Sequential(net.conv_stem, net.bn1, blocks[0])
        self.stages = nn.ModuleList([blocks[1], blocks[2], blocks[3:5], blocks[5]])  # strides 4 to 32
        mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        self.scale, self.shift = nn.Buffer(0.5 / std), nn.Buffer((0.5 - mean) / std)

    def forward(self, images: Tensor) -> list[Tensor]:
        normalized = unpack_alpha(images) * self.scale + self.shift
        maps = [self.stem(normalized.contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class RandomBackbone(Backbone):
    """Pixel patches, and four strided convolutions with fixed random weights. It needs no download.

    A classifier's features ignore brightness, size and position, whose variety these preserve.
    """

    MIN_SIDE, JITTER, WHITENING, WEIGHT = 32, 0.0, 1.0, 0.7
    WIDTHS = (32, 64, 128, 256)
    PATCH_SIZE, PATCH_STRIDE = 4, 3
    MAX_PATCH_VALUES = 512  # the loss holds their covariance matrix

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        self.channels = 3 if channels == 1 else channels
        self.patch_size = min(self.PATCH_SIZE, max(1, math.isqrt(self.MAX_PATCH_VALUES // channels)))
        generator = torch.Generator().manual_seed(0)
        self.layers = nn.ModuleList()
        for index, (inputs, outputs) in enumerate(pairwise((self.channels, *self.WIDTHS))):
            weight = nn.init.kaiming_normal_(torch.empty(outputs, inputs, 3, 3), generator=generator)
            if index == 0:  # a quarter of the filters respond to color, and the others to edges alone
                edges = weight[outputs // 4 :]
                edges.sub_(edges.mean((2, 3), keepdim=True)).mul_(3)
            else:  # the inputs are mostly positive, so an offset would saturate the unit
                weight -= weight.mean((1, 2, 3), keepdim=True)
            layer = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
            layer.load_state_dict(
                {"weight": weight, "bias": 0.05 * torch.randn(outputs, generator=generator)}
            )
            self.layers.append(layer)

    def forward(self, images: Tensor) -> list[Tensor]:
        size = min(self.patch_size, *images.shape[2:])
        return [*self.compute_maps(images), F.unfold(images, size, stride=self.PATCH_STRIDE)[..., None]]

    def compute_maps(self, images: Tensor) -> list[Tensor]:
        """The output of each convolution, without the patches."""
        maps = [images.expand(-1, self.channels, -1, -1)]
        for layer in self.layers:
            maps.append(F.leaky_relu(layer(maps[-1]), 0.1))
        return maps[1:]


def load_backbone(*, pretrained: bool, channels: int = 3) -> Backbone:
    """A new frozen backbone on the CPU, for grids of `channels`.

    Raises:
        OSError: The pretrained weights are not cached, and cannot be downloaded.
    """
    return copy.deepcopy(
        _load_cached(MobileNetBackbone) if pretrained else _load_cached(RandomBackbone, channels)
    )


@cache
def _load_cached(backbone_class: type[Backbone], *arguments: int) -> Backbone:
    with torch.random.fork_rng(devices=[]):
        return backbone_class(*arguments).requires_grad_(False).to(memory_format=torch.channels_last)


def _get_weights_path() -> str:
    """Cached weights need no request, so that training starts at once without a connection."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(MODEL_ID, "model.safetensors")
    return cached if isinstance(cached, str) else hf_hub_download(MODEL_ID, "model.safetensors")


def _fold_batch_norms(net: nn.Module) -> None:
    """Merge each batch norm into the convolution before it. timm's norms contain their activations."""
    for (convolution_name, convolution), (norm_name, norm) in pairwise(list(net.named_modules())):
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            net.set_submodule(convolution_name, nn.utils.fuse_conv_bn_eval(convolution, norm))
            net.set_submodule(norm_name, norm.get_submodule("act"))
