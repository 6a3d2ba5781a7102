"""Pair noise with data by exact optimal transport."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from isofm.flow.checks import check_integer
from isofm.flow.velocity import Condition, get_condition_tensors, promote_to_float32
from isofm.utils.errors import IsofmError


def couple(x0: Tensor, x1: Tensor, *, condition: Condition = None, at_once: int | None = None) -> Tensor:
    """Permute the noise `x0` to minimize the sum of |x0 - x1|^2 (minibatch optimal transport).

    Noise is permuted only among rows with equal conditions, so it remains standard normal given the
    condition, as it is during sampling. Labels therefore give transport within each class. A row with a
    unique condition keeps its noise, since noise selected for that one example would be biased.

    Args:
        x0: Noise, (B, ...). B may be a pool of many batches, which lowers the transport cost.
        x1: Data, (B, ...). It is never permuted, so it stays aligned with its labels and conditions.
        condition: All conditioning inputs: a tensor, or a tuple or dict of tensors, each (B, ...).
        at_once: The maximum row count of one assignment problem, which keeps the time linear in B.

    Returns:
        A permutation of the rows of `x0`, (B, ...).
    """
    if x0.shape != x1.shape:
        raise IsofmError(f"x0 and x1 must have the same shape; got {tuple(x0.shape)} and {tuple(x1.shape)}.")
    chunk_size = len(x0) if at_once is None else check_integer("at_once", at_once, minimum=1)
    order = np.arange(len(x0))
    with torch.inference_mode(), torch.autocast(x0.device.type, enabled=False):
        for group in _group_rows_by_condition(condition, len(x0)):
            for start in range(0, len(group), chunk_size):
                rows = group[start : start + chunk_size]
                is_full_batch = len(rows) == len(x0)
                order[rows] = rows[
                    _solve_assignment(x0, x1) if is_full_batch else _solve_assignment(x0[rows], x1[rows])
                ]
    return x0.index_select(0, torch.from_numpy(order).to(x0.device))


def _group_rows_by_condition(condition: Condition, row_count: int) -> list[NDArray[np.intp]]:
    """Return the indices of each group of two or more rows with equal conditions."""
    if row_count < 2:
        return []
    tensors = get_condition_tensors(condition, row_count)
    if not tensors:
        return [np.arange(row_count)]
    row_bytes = torch.cat(
        [part.flatten().contiguous().view(torch.uint8).view(row_count, -1) for part in tensors], 1
    )
    groups: dict[bytes, list[int]] = {}
    for row, key in enumerate(row_bytes.cpu().numpy()):
        groups.setdefault(key.tobytes(), []).append(row)
    return [np.array(rows) for rows in groups.values() if len(rows) > 1]


def _solve_assignment(x0: Tensor, x1: Tensor) -> NDArray[np.intp]:
    """Return, for each row of `x1`, the index of the row of `x0` that is assigned to it."""
    noise = promote_to_float32(x0).reshape(len(x0), -1)
    data = x1.to(noise.dtype).reshape(len(x1), -1)
    # Adding a constant to a row or a column preserves the optimal assignment, so the norms cancel.
    cost = (data @ noise.T).neg_()
    if not math.isfinite(cost.sum()):
        raise IsofmError("Cannot pair x0 with x1: they contain NaN or infinity. Check the data.")
    cost -= cost.mean(0)
    cost -= cost.amin(1, keepdim=True)
    if len(cost) > 80:
        _subtract_sinkhorn_potentials(cost)
    cost -= cost.amin(0)
    noise_indices: NDArray[np.intp] = linear_sum_assignment(cost.cpu().numpy())[1]
    return noise_indices


def _subtract_sinkhorn_potentials(cost: Tensor) -> None:
    """Shift the columns of `cost` in place so that most row minima lie in distinct columns.

    The shifts are the dual potentials of an annealed, over-relaxed Sinkhorn iteration. They warm-start the
    exact solver: they reduce its running time and do not change the optimal assignment.
    """
    kernel = torch.empty_like(cost)
    for temperature in cost.mean() * cost.new_tensor([0.05, 0.01, 0.002]):
        torch.div(cost, -temperature, out=kernel).clamp_(min=-30).exp_()  # avoids slow subnormals
        row_scales = column_scales = cost.new_ones(len(cost))
        for _ in range(min(3 + len(cost) // 100, 12)):
            row_scales = row_scales * (row_scales * (kernel @ column_scales)) ** -1.5
            column_scales = column_scales * (column_scales * (row_scales @ kernel)) ** -1.5
        cost -= (temperature * column_scales.log()).nan_to_num(0, 0, 0)
        cost -= cost.amin(1, keepdim=True)
