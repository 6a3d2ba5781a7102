"""Training loops as the users of torchcfm and flow_matching write them, and the same loops tuned.

Neither library has a trainer: each gives a probability path, and its examples give the loop around it.
Those examples run eagerly in float32 on a CPU, convert one image at a time behind a DataLoader, read the
loss at every update, and update an EMA one tensor at a time if they have one.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from isofm.data import Dataset
from isofm.processors import create_processor
from isofm.utils.devices import retain_freed_memory, supports_bfloat16

ProbabilityPath = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]
"""From data and labels to t, x_t, the target velocity, and the labels that go with those rows."""


def create_torchcfm_path(transport: bool = False) -> ProbabilityPath:
    from torchcfm import ConditionalFlowMatcher, ExactOptimalTransportConditionalFlowMatcher

    def sample_independent(x1, y):
        return *ConditionalFlowMatcher().sample_location_and_conditional_flow(torch.randn_like(x1), x1), y

    def sample_coupled(x1, y):
        matcher = ExactOptimalTransportConditionalFlowMatcher()
        t, x, u, _, y = matcher.guided_sample_location_and_conditional_flow(torch.randn_like(x1), x1, y1=y)
        return t, x, u, y

    return sample_coupled if transport else sample_independent


def create_flow_matching_path() -> ProbabilityPath:
    from flow_matching.path import CondOTProbPath

    def sample_path(x1, y):
        point = CondOTProbPath().sample(torch.randn_like(x1), x1, torch.rand(len(x1)))
        return point.t, point.x_t, point.dx_t, y

    return sample_path


class TorchcfmUNet(nn.Module):
    """The network of torchcfm's conditional MNIST example, called as ours are."""

    def __init__(self, data: Dataset, **changes: object) -> None:
        from torchcfm.models.unet import UNetModel

        super().__init__()
        sizes = {"num_channels": 32, "num_res_blocks": 1, "num_classes": len(data.schema.classes) + 1}
        self.unet = UNetModel(create_processor(data.schema).model_shape, class_cond=True, **sizes | changes)

    def forward(self, x: Tensor, t: Tensor, condition: dict[str, Tensor]) -> Tensor:
        return self.unet(t, x, condition["label"])


class ImageDataset(torch.utils.data.Dataset):
    """What torchvision's data sets do for each item with ToTensor and Normalize."""

    def __init__(self, data: Dataset) -> None:
        self.images, self.labels = data.examples, data.labels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        stored = self.images[index]
        image = Image.fromarray(stored.squeeze())
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(stored.shape)
        return (pixels.permute(2, 0, 1).contiguous().float() / 255 - 0.5) / 0.5, int(self.labels[index])


def iter_loader_batches(data: Dataset, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    if not data.schema.is_image:  # their examples for vectors use no loader
        return iter_memory_batches(data, size)
    loader = DataLoader(ImageDataset(data), size, shuffle=True, drop_last=True)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def iter_memory_batches(data: Dataset, size: int, device: str = "cpu") -> Iterator[tuple[Tensor, Tensor]]:
    examples = create_processor(data.schema).fit(data).encode(torch.tensor(data.examples)).to(device)
    labels = torch.tensor(data.labels, device=device)
    while True:
        rows = torch.randint(len(examples), (size,), device=device)
        yield examples[rows], labels[rows]


@dataclass(frozen=True)
class Settings:
    batch_size: int
    tuned: bool = False
    """As isofm: bfloat16, channels-last, data in memory, fused updates, its hint to the allocator."""
    compiled: bool = False
    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    label_dropout: float = 0.1
    clip: float | None = 1.0
    ema_decay: float | None = 0.999


class Loop:
    """A peer's training loop. `ema` is the network to sample from."""

    def __init__(self, path: ProbabilityPath, net: nn.Module, data: Dataset, settings: Settings) -> None:
        self.path, self.settings, self.null_label = path, settings, len(data.schema.classes)
        tuned = settings.tuned
        if tuned:
            retain_freed_memory()
        self.net = net.to(memory_format=torch.channels_last if tuned else torch.contiguous_format)
        self.ema = copy.deepcopy(net) if settings.ema_decay else net
        self.weights, self.ema_weights = list(net.parameters()), list(self.ema.parameters())
        self.forward = torch.compile(net, dynamic=False) if settings.compiled else net
        self.bfloat16 = tuned and data.schema.is_image and supports_bfloat16(torch.device("cpu"))
        self.batches = (iter_memory_batches if tuned else iter_loader_batches)(data, settings.batch_size)
        self.optimizer = torch.optim.AdamW(
            self.weights,
            settings.learning_rate,
            settings.betas,
            weight_decay=settings.weight_decay,
            fused=tuned or None,
        )
        self.updates = 0

    def update(self, lr_multiplier: float = 1.0) -> None:
        settings = self.settings
        self.optimizer.param_groups[0]["lr"] = lr_multiplier * settings.learning_rate
        self.optimizer.zero_grad()
        t, x, target, y = self.path(*next(self.batches))
        y = y.where(torch.rand(len(y)) >= settings.label_dropout, self.null_label)
        with torch.autocast("cpu", torch.bfloat16, self.bfloat16):
            v = self.forward(x, t, {"label": y})
        loss = (v.float() - target).square().mean()
        loss.backward()
        if settings.clip:
            nn.utils.clip_grad_norm_(self.weights, settings.clip, foreach=settings.tuned or None)
        self.optimizer.step()
        self.updates += 1
        if settings.ema_decay:
            self._update_ema(min(settings.ema_decay, (1 + self.updates) / (10 + self.updates)))
        if not settings.tuned:
            loss.item()

    @torch.no_grad()
    def _update_ema(self, decay: float) -> None:
        if self.settings.tuned:
            get_ema_multi_avg_fn(decay)(self.ema_weights, self.weights, None)
        else:
            for ema_weight, weight in zip(self.ema_weights, self.weights, strict=True):
                ema_weight.copy_(decay * ema_weight + (1 - decay) * weight)
