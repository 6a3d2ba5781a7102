"""Standardization of numeric features, and its inverse."""

import numpy as np
import torch
from torch import Tensor, nn

from isofm.data.storage import Array
from isofm.processors.statistics import FeatureStatistics, compute_statistics

NO_KNEE = 1e30  # beyond any standardized value, and finite in float32
MIN_KNEE = 4.0
ROUNDING_ERROR = 1e-6  # relative, after a few float32 operations
# Fine-tuning keeps a feature's scaling while the new data has this offset and deviation in its units.
MAX_KEPT_OFFSET, MIN_KEPT_DEVIATION, MAX_KEPT_DEVIATION = 10.0, 0.005, 5.0


class StandardScaler(nn.Module):
    """Standardizes each of `size` features, robustly to outliers. Its statistics are float64.

    Attributes:
        mean, scale: Of the values that are not outliers.
        low_knee, high_knee: On a side with outliers, the standardized value beyond which the map is
            logarithmic. Data without outliers is mapped linearly.
        low, high: The range of `inverse_transform`. It is the dtype's, unless the data shows a bound: a
            constant, a few levels, a point mass or pile-up at the edge, or a single sign.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.scale, self.low, self.high, self.low_knee, self.high_knee = (
            nn.Buffer(torch.full((size,), torch.nan, dtype=torch.float64)) for _ in range(6)
        )
        self.register_load_state_dict_post_hook(_check_statistics)  # type: ignore[no-untyped-call]

    def fit(self, values: Array, name: str) -> None:
        """Measure finite `values`, (N, ...). `name` is the array's name in error messages.

        A fitted scaler keeps the map that a network has learned, and only widens its bounds, for every
        feature whose new values suit that map.
        """
        new = compute_statistics(values, name)
        is_kept = self._find_kept_features(new)
        mean = np.where(is_kept, self.mean.numpy(), new.mean)
        scale = np.where(is_kept, self.scale.numpy(), np.where(new.deviation > 0, new.deviation, 1))
        fitted = {"mean": mean, "scale": scale}
        for side, sign, bound, fence in zip(("low", "high"), (-1, 1), new.bounds, new.fences, strict=True):
            old_bound, old_knee = (sign * self.get_buffer(key).numpy() for key in (side, f"{side}_knee"))
            knee = np.clip(sign * (fence - mean) / scale, MIN_KNEE, NO_KNEE)
            fitted[side] = sign * np.where(is_kept, np.maximum(old_bound, sign * bound), sign * bound)
            fitted[f"{side}_knee"] = sign * np.where(is_kept & (old_knee < NO_KNEE), old_knee, knee)
        self.load_state_dict({key: torch.from_numpy(statistic) for key, statistic in fitted.items()})

    def _find_kept_features(self, new: FeatureStatistics) -> Array:
        """All false before the first fit, since the statistics are NaN."""
        scale = self.scale.numpy()
        offset, deviation = np.abs(new.mean - self.mean.numpy()) / scale, new.deviation / scale
        is_constant = new.deviation <= ROUNDING_ERROR * np.abs(new.mean)
        is_resolved = (deviation >= MIN_KEPT_DEVIATION) | is_constant
        is_kept: Array = (offset <= MAX_KEPT_OFFSET) & (deviation <= MAX_KEPT_DEVIATION) & is_resolved
        return is_kept & (self.low < self.high).numpy()

    def transform(self, values: Tensor) -> Tensor:
        """(values - mean) / scale with compressed tails, as float32, for `values` (B, size) of any dtype."""
        x = _promote_to_exact_float(values, values.dtype)
        linear, excess = self._split_at_knees((x - self.mean.to(x)) / self.scale.to(x))
        return (linear + excess.sign() * (1 + excess.abs()).log()).float().to(values.device)

    def inverse_transform(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The inverse, precise enough for `dtype`, and clamped to the bounds."""
        linear, excess = self._split_at_knees(_promote_to_exact_float(x, dtype))
        x = linear + excess.sign() * (excess.abs().exp() - 1)
        return (x * self.scale.to(x) + self.mean.to(x)).maximum(self.low.to(x)).minimum(self.high.to(x))

    def _split_at_knees(self, x: Tensor) -> tuple[Tensor, Tensor]:
        linear = x.maximum(self.low_knee.to(x)).minimum(self.high_knee.to(x))
        return linear, x - linear


def _check_statistics(scaler: StandardScaler, incompatible_keys: object) -> None:
    if not (all(buffer.isfinite().all() for buffer in scaler.buffers()) and (scaler.scale > 0).all()):
        raise ValueError("the scaler's statistics must be finite, and its scale positive")


def _promote_to_exact_float(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in the smallest float type that holds every value of `dtype`."""
    if dtype.itemsize <= 2 or dtype == torch.float32:
        return x.float()
    return (x.cpu() if x.device.type == "mps" else x).double()  # Apple GPUs have no float64
