"""The feature spaces in which examples are compared, and the default for each kind of data."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from isofm.data import Schema
from isofm.data.fields import to_display_images
from isofm.metrics import networks
from isofm.processors import DataProcessor
from isofm.utils.errors import IsofmError, format_parameter

FeatureExtractor = Callable[[Tensor], Tensor]

FEATURE_NAMES = ("inception", "dinov2", "random", "pixels")
FID_FEATURES = "inception"
STANDARDIZED_FEATURES = "standardised"  # saved scores contain this spelling
THUMBNAIL_SIZE = 16
VALUES_PER_BATCH = 2**18


@dataclass(frozen=True)
class Features:
    """A batched, validated feature extractor: (N, ...) in the data's units -> (N, D) float32 on the CPU.

    Attributes:
        fingerprint: Determines the extractor's output, and is part of cache keys. None disables caching.
        batch_size: By default, as many examples as hold `VALUES_PER_BATCH` values.
    """

    name: str
    extractor: FeatureExtractor
    device: torch.device
    fingerprint: str | None = None
    batch_size: int | None = None

    @torch.no_grad()
    def __call__(self, examples: Tensor) -> Tensor:
        batch_size = self.batch_size or max(1, VALUES_PER_BATCH // examples[0].numel())
        return torch.cat([self._extract_batch(batch) for batch in examples.split(batch_size)])

    def _extract_batch(self, examples: Tensor) -> Tensor:
        features = torch.as_tensor(self.extractor(examples.to(self.device))).cpu()
        if features.ndim < 2 or len(features) != len(examples):
            raise IsofmError(
                f"The features {self.name} must have one row for each of {len(examples)} examples, "
                f"got shape {tuple(features.shape)}."
            )
        if not features.isfinite().all():
            raise IsofmError(f"The features {self.name} contain NaN or infinity. They must be finite.")
        return features.flatten(1).float().contiguous()


def get_offline_features(schema: Schema) -> str | None:
    """The default features that need no download: "random" for images and fields, else None."""
    return "random" if schema.is_spatial else None


def select_features(
    requested: str | FeatureExtractor | None, schema: Schema, *, prefer_fid: bool
) -> str | FeatureExtractor | None:
    """Validate the requested features, or choose the default.

    Args:
        requested: A name, an extractor, or None for the default.
        schema: The layout of the examples to score.
        prefer_fid: Whether images default to the standard FID network, and not to the offline features.

    Returns:
        An argument for `load_features`, or None to compare the standardized examples themselves.
    """
    offline_features = get_offline_features(schema)
    if offline_features is None and isinstance(requested, str):
        raise IsofmError(
            f"The features {requested!r} are for images and fields, not {schema.kind} data. "
            f"Omit {format_parameter('features')}."
        )
    if requested is not None:
        return requested
    return FID_FEATURES if offline_features and prefer_fid else offline_features


def load_features(
    choice: str | FeatureExtractor, device: torch.device, weights: str | Path | None = None
) -> Features:
    """Load a feature extractor, and download its weights if necessary.

    Args:
        choice: One of `FEATURE_NAMES`, which take uint8 images (N, H, W, C), or a function from a batch of
            examples to features (N, D).
        device: Where the extractor runs.
        weights: A local copy of the standard FID network's file.

    Returns:
        A callable from any number of examples, (N, ...), to float32 features (N, D) on the CPU.
    """
    if weights is not None and choice != FID_FEATURES:
        raise IsofmError(
            f"{format_parameter('weights')} is the file of the standard FID network. "
            f"Use it with {format_parameter('features', FID_FEATURES)}."
        )
    if callable(choice):
        # No attribute of a function determines its output, so it has no fingerprint.
        return Features(f"custom:{getattr(choice, '__name__', type(choice).__name__)}", choice, device)
    # The pretrained networks upsample their input, so its size does not predict their memory use.
    batch_size = 8 if device.type == "cpu" else 128
    match choice:
        case "inception":
            extractor = networks.load_inception(device, weights)
            return Features(choice, extractor, device, networks.INCEPTION_SHA256, batch_size)
        case "dinov2":
            extractor, fingerprint = networks.load_dinov2(device)
            return Features(choice, extractor, device, fingerprint, batch_size)
        case "random":
            return Features(choice, networks.build_random_network(device), device, "1")
        case "pixels":
            return Features(choice, compute_thumbnails, device, "1")
    raise IsofmError(f"There are no features named {choice!r}. Choose from {', '.join(FEATURE_NAMES)}.")


def adapt_to_fields(features: Features, schema: Schema) -> Features:
    """Image `features` of fields, which are first converted to 8 bits in the display range of `schema`."""

    def extract_features(fields: Tensor) -> Tensor:
        images = to_display_images(fields.numpy(), schema)
        return features(torch.from_numpy(np.ascontiguousarray(images)))

    fingerprint = f"{features.fingerprint} {schema.channels_first} {schema.display_range}"
    return Features(features.name, extract_features, torch.device("cpu"), fingerprint)


def create_raw_features(processor: DataProcessor) -> Features:
    """Features that use no network: thumbnails of images, or the model space of a fitted `processor`."""
    cpu = torch.device("cpu")
    if processor.schema.is_image:
        return load_features("pixels", cpu)
    return Features(STANDARDIZED_FEATURES, processor.encode, cpu)


def compute_thumbnails(images: Tensor) -> Tensor:
    """uint8 (N, H, W, C) -> (N, D) in [0, 1], average-pooled to at most 16 x 16 pixels."""
    size = (min(images.shape[1], THUMBNAIL_SIZE), min(images.shape[2], THUMBNAIL_SIZE))
    return F.adaptive_avg_pool2d(images.permute(0, 3, 1, 2).float(), size).flatten(1) / 255
