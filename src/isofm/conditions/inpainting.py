"""Inpainting: the pixels of an example that a condition image already holds."""

from collections.abc import Iterator, Mapping
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.conditions.base import get_image_key
from isofm.data import Dataset, Schema
from isofm.data.storage import iter_chunks

type Rule = dict[str, Tensor | bool]

RESAMPLING_MARGIN = 3  # resizing blends a hole into this many pixels around it
MIN_VALUE_CHANGES = 64  # among the known pixels; agreement on a constant background is no evidence


class KnownPixels(nn.Module):
    """Copies known pixels from a condition image into the samples, in the user's units.

    `fit` looks for a rule under which every training example equals a condition image, the source. In order
    of preference, a pixel is known where a mask or an alpha channel is at its maximum or minimum; inside a
    fixed region; or where the source differs from a fill value. Without such a rule, nothing is copied.

    Attributes:
        source: The index of the source's first channel in the stacked condition images, or -1.
        pattern, is_compared: For each stacked channel, the value that selects a pixel, and whether it counts.
        is_inverted: Whether the known pixels are those that do not match the pattern.
        region: (H, W), the pixels that can be known.
        has_margin: Whether the pixels near an unknown one are generated too.
    """

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        height, width, channels = schema.image_shape
        self.names: dict[str, str] = {}
        self.source_offsets: list[int] = []
        stack_size = 0
        for index, image in enumerate(schema.condition_images):
            if image.shape[:2] == (height, width):
                self.names[get_image_key(index)] = image.name
                self.source_offsets += [stack_size] * (image.shape[2] >= channels)
                stack_size += image.shape[2]
        self.source = nn.Buffer(torch.tensor(-1))
        self.pattern = nn.Buffer(torch.zeros(stack_size, dtype=torch.float64))
        self.is_compared = nn.Buffer(torch.zeros(stack_size, dtype=torch.bool))
        self.region = nn.Buffer(torch.zeros(height, width, dtype=torch.bool))
        self.is_inverted, self.has_margin = nn.Buffer(torch.tensor(False)), nn.Buffer(torch.tensor(False))

    @staticmethod
    def is_possible(schema: Schema) -> bool:
        """Whether a condition image has the examples' size, and at least their channels."""
        shapes = [image.shape for image in schema.condition_images if schema.is_spatial]
        return any(shape[:2] == schema.image_shape[:2] and shape >= schema.image_shape for shape in shapes)

    def fit(self, data: Dataset) -> None:
        for propose, source in product((self._propose_masks, self._propose_holes), self.source_offsets):
            for has_margin, rule in product((False, True), propose(data, source)):
                self._set_rule(source=source, has_margin=has_margin, **rule)
                if self._is_rule_supported(data):
                    return
        self._set_rule(source=-1)

    def forward(self, samples: Tensor, images: Mapping[str, Tensor]) -> Tensor:
        """Decoded `samples`, and the condition images by key, not encoded -> samples in the same dtype."""
        stack = torch.cat([images[key].double() for key in self.names], 3)
        is_known, result = self._find_known(stack)[..., None], self.schema.to_channels_last(samples).double()
        for source in self.source_offsets:
            result = self._get_source(stack, source).where(is_known & (self.source == source), result)
        return self.schema.from_channels_last(result).to(samples.dtype).contiguous()

    def _find_known(self, stack: Tensor) -> Tensor:
        """(B, H, W, channels) -> (B, H, W), bool."""
        matches = ((stack == self.pattern) | ~self.is_compared).all(3)
        is_unknown = (matches == self.is_inverted).float()[:, None]
        dilated = F.max_pool2d(is_unknown, 2 * RESAMPLING_MARGIN + 1, stride=1, padding=RESAMPLING_MARGIN)
        return (dilated.where(self.has_margin, is_unknown)[:, 0] == 0) & self.region

    def _get_source(self, stack: Tensor, source: int) -> Tensor:
        return stack[..., source : source + self.schema.image_shape[2]]

    def _select_channels(self, source: int) -> Tensor:
        """For each stacked channel, whether it belongs to the source."""
        offsets = torch.arange(len(self.pattern)) - source
        return (offsets >= 0) & (offsets < self.schema.image_shape[2])

    def _set_rule(self, **rule: Tensor | int) -> None:
        """The buffers that are left out are cleared, and `region` is then the whole image."""
        for name, buffer in self.named_buffers():
            buffer.copy_(torch.as_tensor(rule.get(name, name == "region")))

    def _propose_masks(self, data: Dataset, source: int) -> Iterator[Rule]:
        stack, _ = next(self._iter_pairs(data, source))
        for is_compared in torch.eye(len(self.pattern), dtype=torch.bool)[~self._select_channels(source)]:
            for pattern in (stack.amax((0, 1, 2)), stack.amin((0, 1, 2))):
                yield {"pattern": pattern, "is_compared": is_compared}

    def _propose_holes(self, data: Dataset, source: int) -> Iterator[Rule]:
        """A fill value, unless the hole is fixed: a region includes the known pixels of that value too."""
        mismatch_counts, fill = torch.zeros(self.region.shape), None
        for stack, is_equal in self._iter_pairs(data, source):
            mismatch_counts += (~is_equal).sum(0)
            if fill is None and not is_equal.all():
                fill = stack[~is_equal].median(0).values
            if mismatch_counts.all():
                break
        region, is_source = mismatch_counts == 0, self._select_channels(source)
        if fill is None:
            yield {"region": region}
            return
        holes = (stack[:, ~region] for stack, _ in self._iter_pairs(data, source))
        if any((values != fill)[..., is_source].any() for values in holes):
            yield {"pattern": fill, "is_compared": is_source, "is_inverted": True}
        # Sparse damage, such as dust, spares some pixels in every example by chance.
        spared_count = region.numel() * (1 - mismatch_counts[~region].mean() / len(data)) ** len(data)
        if region.any() and spared_count < 1:
            yield {"region": region}

    def _is_rule_supported(self, data: Dataset) -> bool:
        change_count, source = 0, int(self.source)
        for stack, is_equal in self._iter_pairs(data, source):
            is_known = self._find_known(stack)
            if (is_known & ~is_equal).any():
                return False
            change_count += int(self._get_source(stack, source)[is_known].diff(dim=0).any(1).sum())
        return change_count >= MIN_VALUE_CHANGES

    def _iter_pairs(self, data: Dataset, source: int) -> Iterator[tuple[Tensor, Tensor]]:
        """In chunks: the stacked condition images, and where the examples equal the source, (B, H, W)."""
        for start, chunk in iter_chunks(data.examples):
            images = (data.condition_images[name][start : start + len(chunk)] for name in self.names.values())
            stack = torch.cat([torch.tensor(image).double() for image in images], 3)
            examples = self.schema.to_channels_last(torch.tensor(chunk))
            yield stack, (self._get_source(stack, source) == examples.double()).all(3)
