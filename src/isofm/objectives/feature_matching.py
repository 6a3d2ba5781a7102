"""Post-training for grids: the Fréchet loss in frozen networks' features, and energy scores beside it."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from isofm.flow.frechet import FeatureMoments, FrechetLoss, normalize_gradient
from isofm.nets.backbones import Backbone
from isofm.objectives.base import Batch, Objective, Student
from isofm.objectives.energy import EnergyScores, repeat_examples
from isofm.processors import DataProcessor

MAX_SHIFT, MAX_ZOOM = 1 / 16, 0.1  # fractions of a side
HORIZON_BATCHES = {"local": 6, "pooled": 24}
GRADIENT_NORM = 0.1


def supports_pretrained_features(processor: DataProcessor) -> bool:
    """Whether model space is an image, and not latents or a field that is neither grayscale nor RGB."""
    return processor.is_pixel_space or (
        processor.schema.kind == "field" and processor.model_shape[0] in (1, 3)
    )


class FeatureDistance(nn.Module):
    """One Fréchet loss for each stage of a backbone's local features, and one for their average."""

    def __init__(self, backbone: Backbone, precision: str) -> None:
        super().__init__()
        self.backbone, self.precision = backbone, precision
        self.terms = nn.ModuleDict()

    @torch.no_grad()
    def fit(self, batches: Iterable[Batch], class_count: int, batch_size: int) -> None:
        """Measure the feature statistics of the real images `x1`."""
        moments: dict[str, FeatureMoments] = defaultdict(lambda: FeatureMoments(class_count))
        for batch in batches:
            for name, features in self._extract_features(batch.x1, batch.uniform).items():
                moments[name].add(features, batch.condition.get("label"))
        for name, real in moments.items():
            horizon = batch_size * HORIZON_BATCHES[name.partition("_")[0]]
            self.terms[name] = FrechetLoss(real, horizon=horizon, whitening=self.backbone.WHITENING).to(
                next(self.backbone.parameters()).device
            )

    def forward(self, images: Tensor, batch: Batch, bounds: Tensor) -> Tensor:
        images = normalize_gradient(images, GRADIENT_NORM * self.backbone.WEIGHT).clamp(*bounds)
        distances = []
        for name, features in self._extract_features(images, batch.uniform).items():
            # Each term moves its features by the same fraction of their spread.
            term = self.terms[name]
            balanced = normalize_gradient(features, features.shape[1] ** -0.5 / term.get_buffer("spread"))
            distances.append(term(balanced, batch.condition.get("label")))
        return torch.stack(distances).mean()

    def _extract_features(self, images: Tensor, uniform: Tensor) -> dict[str, Tensor]:
        enlarged = resample_with_jitter(
            images, self.backbone.MIN_SIDE, self.backbone.JITTER * (2 * uniform - 1)
        )
        with torch.autocast(images.device.type, torch.bfloat16, self.precision == "bfloat16"):
            maps = [features.float().flatten(2).mT for features in self.backbone(enlarged)]
        local = {f"local_{index}": features for index, features in enumerate(maps)}
        return local | {
            f"pooled_{index}": features.mean(1, keepdim=True) for index, features in enumerate(maps)
        }


class FeatureMatching(Objective):
    """The distance from the student's images to the data in each backbone, by the loss's name.

    Feature statistics are kept for each class, so they cannot tie a sample to a continuous condition. They
    also miss the weak high frequencies of a smooth field. Energy scores are added in both cases, so that only
    pixels with at most a label go without them.
    """

    def __init__(
        self, student: Student, distances: dict[str, FeatureDistance], processor: DataProcessor
    ) -> None:
        super().__init__()
        self.student, self.distances = student, nn.ModuleDict(distances)
        device = next(student.parameters()).device
        self.bounds = nn.Buffer(processor.get_bounds().to(device))
        self.energy_scores = (
            EnergyScores(processor.model_shape).to(device) if _needs_pairs(processor) else None
        )

    @staticmethod
    def get_batch_multiple(processor: DataProcessor) -> int:
        """The Fréchet loss splits a microbatch into independent halves, and each needs whole pairs."""
        return 4 if _needs_pairs(processor) else 2

    def get_running_state(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.distances.state_dict().items() if ".terms." in name}

    def forward(self, batch: Batch, progress: Tensor, phase: int) -> dict[str, Tensor]:
        batch = repeat_examples(batch) if self.energy_scores else batch
        images = self.student(batch.x0, batch.condition)
        losses = {name: distance(images, batch, self.bounds) for name, distance in self.distances.items()}
        return losses | (self.energy_scores(images, batch.x1, self.bounds) if self.energy_scores else {})


def _needs_pairs(processor: DataProcessor) -> bool:
    is_pixel_range = torch.allclose(processor.get_bounds().abs(), torch.ones(()))
    return processor.schema.has_continuous_condition or not is_pixel_range


def resample_with_jitter(images: Tensor, min_side: int, jitter: Tensor) -> Tensor:
    """Enlarge (B, C, H, W) bilinearly, with each axis zoomed and shifted by `jitter`, (B,) in [-1, 1].

    The jitter keeps the student from exploiting the backbone's pixel grid. As two matrix products it has a
    deterministic gradient, unlike `grid_sample` on a GPU.
    """
    factor = max(1, min_side / max(images.shape[2:]))
    draws = [jitter.roll(offset)[:, None] for offset in range(4)]
    matrices = []
    for size, zoom, shift in zip(images.shape[2:], draws[:2], draws[2:], strict=True):
        count = round(factor * size)
        grid = (torch.arange(count, device=images.device) + 0.5) / count - 0.5
        centers = size * (grid * (1 + MAX_ZOOM * zoom) + MAX_SHIFT * shift) + (size - 1) / 2
        distances = centers.clamp(0, size - 1)[..., None] - torch.arange(size, device=images.device)
        matrices.append((1 - distances.abs()).clamp(min=0)[:, None])
    return matrices[0] @ images @ matrices[1].mT
