"""The statistics of numeric features that scaling needs: moments without outliers, and evident bounds."""

from typing import NamedTuple

import numpy as np

from isofm.data.limits import LARGEST_EXACT_INTEGER
from isofm.data.storage import Array, iter_chunks
from isofm.utils.errors import IsofmError

SAMPLE_VALUES, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 2**22, 16, 8192
TRIM_FRACTION, FENCE_WIDTHS = 0.025, 1.5  # the fences of a normal distribution are at 7.8 deviations
MIN_OUTLIER_ROWS = 10  # fewer rows do not show what is typical
MAX_DISCRETE_LEVELS = 32
POINT_MASS_RATIO = 4  # of the rows at an edge to the rows of an average distinct value
MIN_PILE_UP_ROWS, PILE_UP_FRACTION, PILE_UP_WIDTH = 100, 0.05, 0.01


class FeatureStatistics(NamedTuple):
    """Each is (D,) float64, in the data's units."""

    mean: Array
    deviation: Array
    """Both exclude the values beyond the fences."""
    fences: tuple[Array, Array]
    """Lower and upper; infinite on a side without outliers."""
    bounds: tuple[Array, Array]
    """Lower and upper; the dtype's limit on a side where the data shows no bound."""


def compute_statistics(values: Array, name: str) -> FeatureStatistics:
    """Measure finite `values`, (N, ...), in one pass. `name` is the array's name in error messages."""
    sample = _draw_sorted_sample(values)
    # Sums about the median keep their precision however large the offset.
    origin = low = high = sample[len(sample) // 2]
    count, total, squares = np.zeros((3, len(origin)))
    with np.errstate(over="ignore", invalid="ignore"):
        lower, upper = _compute_fences(sample)
        for _, chunk in iter_chunks(values):
            rows = np.array(chunk, np.float64).reshape(len(chunk), -1)
            low, high = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
            is_inlier = (rows >= lower) & (rows <= upper)
            rows = np.where(is_inlier, rows - origin, 0)
            count += is_inlier.sum(0)
            total += rows.sum(0)
            squares += np.square(rows).sum(0)
        shift = total / count
        deviation = np.sqrt(np.maximum(squares / count - shift**2, 0))

    largest = max(-low.min(), high.max())
    inexact = values.dtype.kind in "iu" and largest >= LARGEST_EXACT_INTEGER
    if inexact or not np.isfinite(deviation).all():
        raise IsofmError(f"{name} reaches {largest:.3g}, too large to scale exactly. Use smaller units.")
    fences = np.where(low < lower, lower, -np.inf), np.where(high > upper, upper, np.inf)
    minimum, maximum = _get_dtype_limits(values.dtype)
    bounds = (
        np.maximum(-_find_upper_bound(-sample[::-1], -low, -high, -lower, values.dtype), minimum),
        np.minimum(_find_upper_bound(sample, high, low, upper, values.dtype), maximum),
    )
    return FeatureStatistics(origin + shift, deviation, fences, bounds)


def _draw_sorted_sample(values: Array) -> Array:
    """Random rows as (K, D) float64, with each feature in ascending order."""
    count = min(max(SAMPLE_VALUES // max(1, values[0].size), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS, len(values))
    indices = np.sort(np.random.default_rng(0).choice(len(values), count, replace=False))
    return np.sort(np.array(values[indices], np.float64).reshape(count, -1), axis=0)


def _compute_fences(sample: Array) -> tuple[Array, Array]:
    """The limits beyond which a value is an outlier, from the trimmed range of each feature.

    That range covers most rows and most distinct values, so the nonzero values of sparse data are inliers.
    """
    trim = int(np.ceil(TRIM_FRACTION * len(sample))) if len(sample) >= MIN_OUTLIER_ROWS else 0
    ranks = np.cumsum(np.diff(sample, axis=0, prepend=sample[:1]) > 0, axis=0, dtype=np.int32)
    rank_trim = np.ceil(TRIM_FRACTION * (ranks[-1] + 1))
    is_kept = (ranks >= rank_trim) & (ranks <= ranks[-1] - rank_trim)
    low = np.minimum(sample[trim], sample.min(0, initial=np.inf, where=is_kept))
    high = np.maximum(sample[-1 - trim], sample.max(0, initial=-np.inf, where=is_kept))
    margin = np.where(high > low, FENCE_WIDTHS * (high - low), np.inf)
    return low - margin, high + margin


def _find_upper_bound(sample: Array, high: Array, low: Array, fence: Array, dtype: np.dtype) -> Array:
    """The maximum `high` where the data stops there, else 0 for non-positive data, else infinity."""
    level_count = 1 + (np.diff(sample, axis=0) > 0).sum(0)
    rows_per_level = len(sample) / level_count
    has_few_integers = (dtype.kind != "f") & (high - low < MAX_DISCRETE_LEVELS)
    has_few_levels = (level_count <= MAX_DISCRETE_LEVELS) & (rows_per_level >= POINT_MASS_RATIO)
    has_point_mass = (sample == high).sum(0) >= POINT_MASS_RATIO * rows_per_level
    index = int(PILE_UP_FRACTION * len(sample))
    width = sample[-1 - index] - sample[index]
    has_pile_up = (len(sample) >= MIN_PILE_UP_ROWS) & (high - sample[-1 - index] < PILE_UP_WIDTH * width)
    is_bounded = (high == low) | has_few_integers | has_few_levels | has_point_mass | has_pile_up
    # Decoding expands a compressed tail exponentially, so it extends only as far again as the data does.
    bound = np.where(is_bounded, high, np.where(high > fence, high + (high - fence), np.inf))
    return np.where(high <= 0, np.minimum(bound, 0), bound)


def _get_dtype_limits(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    limits = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
    return max(limits.min, -LARGEST_EXACT_INTEGER), min(limits.max, LARGEST_EXACT_INTEGER)
