"""Segmentation maps, whose pixels are category IDs: recognition by content, resizing and colors."""

import colorsys
from collections.abc import Iterable

import numpy as np

from isofm.data.options import Size
from isofm.data.storage import Array, iter_chunks
from isofm.utils.errors import IsofmError, format_parameter

VOID_ID = 255  # by convention, unlabeled pixels
FEW_IDS, MANY_IDS = 16, 64


def are_segmentation_maps(batches: Iterable[Array]) -> bool:
    """Whether (N, H, W, C) `batches` hold one channel of small integers, which as intensities are black."""
    is_present = np.zeros(VOID_ID + 1, bool)
    pair_count = change_count = unit_change_count = 0
    for batch in batches:
        if batch.dtype.kind not in "biu" or batch.shape[3] != 1 or batch.min() < 0 or batch.max() > VOID_ID:
            return False
        ids = batch[..., 0].astype(np.int16)
        is_present[ids] = True
        if is_present[MANY_IDS:VOID_ID].any():
            return False
        for changes in (np.diff(ids, axis=1), np.diff(ids, axis=2)):
            pair_count += changes.size
            change_count += int(np.count_nonzero(changes))
            unit_change_count += int(np.count_nonzero(np.abs(changes) == 1))
    present_ids = np.flatnonzero(is_present[:VOID_ID])
    if len(present_ids) < 2 or change_count == 0:
        return False
    # A dark photograph changes between most neighbors, or else by one level at a time.
    has_regions = 4 * change_count < pair_count and 2 * unit_change_count < change_count
    return bool(present_ids[-1] < FEW_IDS or has_regions)


def is_segmentation_array(images: Array) -> bool:
    return are_segmentation_maps(chunk for _, chunk in iter_chunks(images))


def find_category_ids(maps: Array) -> tuple[int, ...]:
    """The distinct values of (N, H, W, C) `maps`, in ascending order."""
    ids: set[float] = set()
    for _, chunk in iter_chunks(maps):
        ids.update(np.unique(chunk).tolist())
        if maps.shape[3] != 1 or not ids <= set(range(VOID_ID + 1)):
            raise IsofmError(
                f"{format_parameter('layout', 'segmentation')} needs one channel of integers from 0 to "
                f"{VOID_ID}, but the data has {maps.shape[3]} channel(s) from {min(ids):g} to {max(ids):g}."
            )
    return tuple(sorted(map(int, ids)))


def resize_and_crop_map(ids: Array, size: Size) -> Array:
    """`resize_and_crop` for (H, W, C) category `ids`, by nearest neighbor."""
    step = min(ids.shape[0] / size[0], ids.shape[1] / size[1])
    rows, columns = (
        (source / 2 + (np.arange(target) + 0.5 - target / 2) * step).astype(int)
        for source, target in zip(ids.shape, size, strict=False)
    )
    resized: Array = ids[rows[:, None], columns]
    return resized


def create_palette() -> Array:
    """(256, 3) uint8: black for 0, white for `VOID_ID`, and hues a golden angle apart for the other IDs."""
    colors = [colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.7, 0.95) for index in range(1, VOID_ID)]
    palette: Array = np.rint(255 * np.array([(0, 0, 0), *colors, (1, 1, 1)])).astype(np.uint8)
    return palette
