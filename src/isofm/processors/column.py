"""One column of a table as a mode and a rank within that mode."""

import numpy as np
import torch
from torch import Tensor, nn

from isofm.data.columns import Modes
from isofm.data.storage import Array
from isofm.data.structure import assign_modes


class ColumnTransform(nn.Module):
    """The quantile function of each interval of `modes`, at the centers of equal probability bins."""

    def __init__(self, modes: Modes) -> None:
        super().__init__()
        self.modes = modes
        self.quantiles = nn.Buffer(
            torch.zeros(len(modes.intervals), modes.quantile_count, dtype=torch.float64)
        )
        self.register_load_state_dict_post_hook(_check_quantiles)  # type: ignore[no-untyped-call]

    def fit(self, values: Array) -> None:
        modes, count = self.modes, self.modes.quantile_count
        intervals = assign_modes(modes, values) - len(modes.masses)
        for index, lowest in enumerate(modes.intervals):
            members = (
                np.sort(values[intervals == index]) if (intervals == index).any() else np.array([lowest])
            )
            positions = (np.arange(count) + 0.5) * (len(members) / count) - 0.5
            positions = positions.round() if modes.is_discrete else positions
            self.quantiles[index] = torch.from_numpy(np.interp(positions, np.arange(len(members)), members))

    def transform(self, values: Array) -> tuple[Array, Array, Array]:
        """(B,) values -> their modes, and the lower and upper bounds of their ranks in [0, 1].

        The bounds span the nearest quantile's ties. Outside the intervals they are 0 and 1.
        """
        assigned = assign_modes(self.modes, values)
        lower, upper = np.zeros(len(values)), np.ones(len(values))
        for index, quantiles in enumerate(self.quantiles.numpy()):
            rows = assigned == len(self.modes.masses) + index
            midpoints = (quantiles[:-1] + quantiles[1:]) / 2
            first = np.searchsorted(quantiles, quantiles[np.searchsorted(midpoints, values[rows])])
            stop = np.searchsorted(quantiles, quantiles[first], side="right")
            lower[rows], upper[rows] = first / len(quantiles), stop / len(quantiles)
        return assigned, lower, upper

    def inverse_transform(self, assigned: Tensor, ranks: Tensor) -> Tensor:
        """(B,) modes and ranks in [0, 1] -> float64 values."""
        modes, count = self.modes, self.modes.quantile_count
        constants = [*modes.masses, *modes.intervals, *[torch.nan] * modes.has_missing]
        values = torch.tensor(constants, dtype=torch.float64)[assigned]
        if not modes.intervals:
            return values
        interval = assigned - len(modes.masses)
        is_in_interval = (interval >= 0) & (interval < len(modes.intervals))
        position = (ranks.double() * count - 0.5).clamp(0, count - 1)
        position = position.round() if modes.is_discrete else position
        index, row = position.floor().long(), interval.clamp(0, len(modes.intervals) - 1)
        left, right = self.quantiles[row, index], self.quantiles[row, (index + 1).clamp(max=count - 1)]
        return (left + (position - index) * (right - left)).where(is_in_interval, values)


def _check_quantiles(transform: ColumnTransform, incompatible_keys: object) -> None:
    if not transform.quantiles.isfinite().all():
        raise ValueError("a column's quantiles must be finite")
