"""Inference of the state dimensions that are angles, and of those that track an action."""

import math

import numpy as np

from isofm.data.storage import Array

MAX_LEVELS = 8  # an action dimension with at most this many values is discrete
MAX_OFFSET_RATIO = 0.5  # of the action's standard deviation


def infer_angle_periods(states: Array, is_continuation: Array) -> dict[int, float]:
    """Find the dimensions that jump by a full turn within an episode, and are otherwise continuous.

    Args:
        states: (N, S).
        is_continuation: (N - 1,), whether row i + 1 is in the episode of row i.
    """
    steps = np.abs(np.diff(states, axis=0))[is_continuation]
    periods: dict[int, float] = {}
    for period in (2 * math.pi, 360.0):
        is_wrap, is_jump = steps > 0.85 * period, steps > 0.25 * period
        is_angle = (
            (np.ptp(states, axis=0) <= 1.001 * period)
            & (is_wrap.sum(0) > 0.8 * is_jump.sum(0))
            & (((steps > 0) & ~is_jump).sum(0) > is_jump.sum(0))  # a flag has no small steps
        )
        periods |= dict.fromkeys(np.flatnonzero(is_angle).tolist(), period)
    return periods


def infer_anchors(actions: Array, states: Array) -> dict[int, int]:
    """Map each continuous action dimension to a state dimension that stays close to it, if there is one."""
    anchors = {}
    for index, action in enumerate(actions.T.astype(np.float64)):
        offsets = np.sqrt(np.square(states - action[:, None]).mean(0))
        if len(np.unique(action)) > MAX_LEVELS and (offsets < MAX_OFFSET_RATIO * action.std()).any():
            anchors[index] = int(offsets.argmin())
    return anchors
