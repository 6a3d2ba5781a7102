"""The terms of post-training that tie a grid to its condition: energy scores against the paired example."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.flow.energy import energy_score
from isofm.flow.frechet import normalize_gradient
from isofm.nets.backbones import RandomBackbone
from isofm.objectives.base import Batch

GRADIENT_NORMS = {"patches": 0.2, "features": 0.1, "spectrum": 0.05}
PATCH_SIZE = 3
BANDS_PER_OCTAVE = 2


def repeat_examples(batch: Batch) -> Batch:
    """Each odd row takes the example and the condition of the row before it, and keeps its own noise."""

    def repeat(values: Tensor) -> Tensor:
        return torch.stack([values[::2]] * 2, 1).flatten(0, 1)

    condition = {name: repeat(values) for name, values in batch.condition.items()}
    return batch._replace(x1=repeat(batch.x1), condition=condition)


class EnergyScores(nn.Module):
    """Scores grids of `shape`, (C, H, W), in patches at every scale, random features and spectral bands."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, height, width = shape
        self.backbone = RandomBackbone(channels).requires_grad_(False)
        self.bands = nn.Buffer(_create_band_matrix(height, width))

    def forward(self, samples: Tensor, examples: Tensor, bounds: Tensor) -> dict[str, Tensor]:
        """Both are in the row order of `repeat_examples`. `samples` are clamped to `bounds`."""
        extractors = {
            "patches": _extract_patches,
            "features": self._extract_features,
            "spectrum": self._extract_amplitudes,
        }
        losses = {}
        for name, extract in extractors.items():
            generated = extract(normalize_gradient(samples, GRADIENT_NORMS[name]).clamp(*bounds))
            pairs = zip(generated, extract(examples[::2]), strict=True)
            scores = [energy_score(features[::2], features[1::2], target) for features, target in pairs]
            losses[f"energy_{name}"] = torch.stack(scores).mean()
        return losses

    def _extract_features(self, grids: Tensor) -> list[Tensor]:
        return [features.flatten(2).mT for features in self.backbone.compute_maps(grids)]

    def _extract_amplitudes(self, grids: Tensor) -> list[Tensor]:
        """The norm of each channel in each band. Its gradient has unit length however weak the band is."""
        power = torch.view_as_real(torch.fft.rfft2(grids, norm="ortho")).square().sum(-1)
        return [(power.flatten(2) @ self.bands + 1e-12).sqrt()[..., None]]


def _extract_patches(grids: Tensor) -> list[Tensor]:
    """Overlapping patches, (B, positions, values), from each level of a pyramid."""
    levels = [grids]
    while min(levels[-1].shape[2:]) > 2 * PATCH_SIZE:
        levels.append(F.avg_pool2d(levels[-1], 2, ceil_mode=True))
    return [F.unfold(level, PATCH_SIZE, padding=1, stride=2).mT for level in levels]


def _create_band_matrix(height: int, width: int) -> Tensor:
    """(frequencies of `rfft2`, bands), one-hot. The bands are rings, and the mean is a band of its own."""
    radii = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width)).flatten()
    _, indices = (BANDS_PER_OCTAVE * radii.log2()).round().unique(return_inverse=True)
    return F.one_hot(indices).float()
