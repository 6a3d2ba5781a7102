"""Recordings of episodes, cut into action chunks that are conditioned on the observation history."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from isofm.data import limits
from isofm.data.dataset import Dataset
from isofm.data.decoding import resize_images
from isofm.data.numeric import check_finite, to_numeric_array, to_numpy
from isofm.data.options import ImageOptions, Size
from isofm.data.recording_layout import RecordingLayout
from isofm.data.schema import Schema
from isofm.data.selection import Selection
from isofm.data.state_inference import infer_anchors, infer_angle_periods
from isofm.data.storage import Array, concatenate_on_disk, iter_chunks, map_chunks
from isofm.utils.errors import IsofmError, format_names, format_parameter, log, suggest_name

RECORDING_KEYS = frozenset({"action", "episode_ends"})
N_OBS_STEPS, HORIZON, N_ACTION_STEPS = 2, 16, 4
VALIDATION_INTERVAL = 20  # every 20th episode is held out
MIN_CAMERA_SIDE, MAX_CAMERA_SIDE = 16, 128
FRAMES_PER_CHUNK = 256


@dataclass(frozen=True)
class WindowOptions:
    """The options of `read` with the same names. None selects the default."""

    n_obs_steps: int | None = None
    horizon: int | None = None
    n_action_steps: int | None = None

    def resolve_lengths(self, like: Schema | None) -> tuple[int, int, int]:
        """The defaults are those of `like`, if it describes a recording."""
        layout = like.recording if like else None
        horizon = self.horizon or (
            like.shape[0] if like and layout else max(HORIZON, self.n_action_steps or 0)
        )
        n_action_steps = self.n_action_steps or min(
            layout.n_action_steps if layout else N_ACTION_STEPS, horizon
        )
        check_action_steps(n_action_steps, horizon)
        return self.n_obs_steps or (layout.n_obs_steps if layout else N_OBS_STEPS), horizon, n_action_steps

    def check_unset(self) -> None:
        """Reject these options for data that is not a recording."""
        for name, value in asdict(self).items():
            if value is not None:
                raise IsofmError(
                    f"{format_parameter(name)} applies to a recording, which has `action` and `episode_ends`."
                )


def check_action_steps(n_action_steps: int, horizon: int) -> None:
    if n_action_steps > horizon:
        raise IsofmError(
            f"{format_parameter('n_action_steps', n_action_steps)} exceeds the {horizon} actions that are "
            f"predicted. Lower it, or train with a larger {format_parameter('horizon')}."
        )


def is_recording(keys: Collection[Any]) -> bool:
    """Whether arrays with these keys are meant as a recording, even an incomplete one."""
    return not RECORDING_KEYS.isdisjoint(keys) and (
        RECORDING_KEYS.issubset(keys) or {"data", "images"}.isdisjoint(keys)
    )


def select_observations(names: Collection[str], skip_columns: Sequence[str]) -> list[str]:
    """The sorted `names`, without the recording's own keys and `skip_columns`."""
    candidates = sorted(set(names) - RECORDING_KEYS)
    for name in skip_columns:
        if name not in candidates:
            raise IsofmError(f"There is no observation {name!r} to skip. {suggest_name(name, candidates)}")
    return [name for name in candidates if name not in skip_columns]


def create_chunk_dataset(
    arrays: Mapping[str, Any],
    windows: WindowOptions,
    options: ImageOptions,
    selection: Selection,
    split: str,
) -> Dataset:
    """One example for each timestep: the `horizon` actions from it on, given the observations up to it.

    At an episode's start the history repeats the first observation. At its end the chunk repeats the last
    action, and `Dataset.lengths` excludes that padding. With `selection.like`, the observations, angles,
    anchors and camera sizes are those of that schema, since a trained model depends on them.
    """
    if missing := RECORDING_KEYS - arrays.keys():
        raise IsofmError(
            "A recording needs `action` (N x A) and `episode_ends` (the row after each episode's last), "
            f"but has no `{min(missing)}`. Its keys are {format_names(list(arrays))}."
        )
    if selection.unconditional or selection.label_column or options.condition_images:
        settings = ", ".join(map(format_parameter, ("unconditional", "label_column", "condition_images")))
        raise IsofmError(f"A recording's conditions are its observations. Leave out {settings}.")
    like = selection.like
    expected = like.recording if like else None
    n_obs_steps, horizon, n_action_steps = windows.resolve_lengths(like)
    actions = to_numeric_array(arrays["action"], "action")
    if actions.ndim != 2:
        raise IsofmError(f"`action` must be N x A, a row for each timestep, but has shape {actions.shape}.")
    check_finite(actions, "action")
    ends = _parse_episode_ends(arrays["episode_ends"], len(actions))
    names = select_observations(arrays.keys(), selection.skip_columns)
    if expected:
        names = _match_observations(names, expected)
    if not names:
        raise IsofmError("The recording has no observations. Add an array such as `state`, N x S.")
    observations = {name: _parse_observation(arrays[name], name, len(actions)) for name in names}
    cameras = {name: _to_frames(values) for name, values in observations.items() if _is_camera(values)}
    states = {name: values for name, values in observations.items() if name not in cameras}
    state_size = sum(values[0].size for values in states.values())
    remedy = f"Exclude some with {format_parameter('skip_columns')}."
    limits.check_limit(limits.CONDITION_VALUES, n_obs_steps * state_size, "observed values", remedy)

    state = concatenate_states(states, len(actions))
    episodes = np.searchsorted(ends, np.arange(len(actions)), side="right")
    layout = RecordingLayout(
        n_obs_steps=n_obs_steps,
        n_action_steps=n_action_steps,
        states={name: values.shape[1:] for name, values in states.items()},
        cameras={name: frames.shape[1:] for name, frames in cameras.items()},
        angle_periods=infer_angle_periods(state, np.diff(episodes) == 0),
        anchors=infer_anchors(actions, state),
    )
    if like and expected:
        _check_shapes(layout, actions.shape[1], expected, like.shape[1])
        layout = expected.model_copy(update={"n_obs_steps": n_obs_steps, "n_action_steps": n_action_steps})

    rows = np.flatnonzero(_select_episodes(len(ends), split)[episodes])[:, None]
    start, stop = np.r_[0, ends][episodes[rows]], ends[episodes[rows]]
    history = np.maximum(rows + np.arange(1 - n_obs_steps, 1), start)
    sizes = {name: _limit_size(frames) for name, frames in cameras.items()}
    sizes |= {camera.name: camera.shape[:2] for camera in (like.condition_images if like else ())}
    images = {
        name: _stack_on_disk(resize_images(frames, options.size or sizes[name]), history)
        for name, frames in cameras.items()
    }
    schema = Schema.model_validate(
        {
            "kind": "actions",
            "shape": (horizon, actions.shape[1]),
            "dtype": actions.dtype.name,
            "condition_size": n_obs_steps * state_size,
            "condition_images": [
                {"name": name, "shape": stacked.shape[1:], "dtype": stacked.dtype.name}
                for name, stacked in images.items()
            ],
            "recording": layout,
        }
    )
    log.info(f"Recording of {len(ends):,} episodes, with the observations {format_names(names)}.")
    return Dataset(
        examples=actions[np.minimum(rows + np.arange(horizon), stop - 1)],
        labels=None,
        condition=state[history].reshape(len(rows), -1) if states else None,
        schema=schema,
        condition_images=images,
        lengths=np.minimum(stop - rows, horizon)[:, 0],
    )


def concatenate_states(states: Mapping[str, Array], row_count: int) -> Array:
    """The state vectors, (row_count, S), in float32 unless an observation needs float64."""
    columns = [states[name].reshape(row_count, -1) for name in sorted(states)]
    return np.concatenate([np.empty((row_count, 0), np.float32), *columns], axis=1)


def stack_history(frames: Array) -> Array:
    """(N, T, H, W, C) -> (N, H, W, T * C), oldest first."""
    return np.concatenate(list(frames.swapaxes(0, 1)), axis=-1)


def _match_observations(names: Sequence[str], expected: RecordingLayout) -> list[str]:
    expected_names = sorted(expected.states | expected.cameras)
    if missing := [name for name in expected_names if name not in names]:
        found = format_names(names) or "none"
        raise IsofmError(f"The model observes {format_names(missing)}, but the recording has {found}.")
    return expected_names


def _check_shapes(
    layout: RecordingLayout, action_size: int, expected: RecordingLayout, expected_action_size: int
) -> None:
    shapes = layout.states | layout.cameras | {"action": (action_size,)}
    for name, shape in (expected.states | expected.cameras | {"action": (expected_action_size,)}).items():
        if shapes[name] != shape:
            raise IsofmError(f"{name!r} has shape {shape} in the model, but {shapes[name]} in the recording.")


def _stack_on_disk(frames: Array, history: Array) -> Array:
    chunks = np.array_split(history, math.ceil(len(history) / FRAMES_PER_CHUNK))
    return concatenate_on_disk(stack_history(frames[rows]) for rows in chunks)


def _parse_episode_ends(values: Any, row_count: int) -> Array:
    ends = to_numeric_array(values, "episode_ends").ravel()
    if ends[-1] != row_count or (ends % 1).any() or (np.diff(ends.astype(np.int64), prepend=0) <= 0).any():
        raise IsofmError(
            "`episode_ends` must be increasing integers, each the row after an episode's last, and end with "
            f"the {row_count:,} rows of `action`. Got {np.array2string(ends, threshold=6)}. "
            "For episode lengths, take their cumulative sum."
        )
    return ends.astype(np.int64)


def _parse_observation(values: Any, name: str, row_count: int) -> Array:
    array = to_numpy(values)
    if array.shape[:1] != (row_count,) or array.dtype.kind not in "biuf":
        raise IsofmError(
            f"An observation needs numbers for each of the {row_count:,} actions, but {name!r} is "
            f"{array.dtype} of shape {array.shape}. Otherwise name it in {format_parameter('skip_columns')}."
        )
    array = to_numeric_array(array, name)
    check_finite(array, name)
    return array


def _is_camera(values: Array) -> bool:
    return values.ndim in (3, 4) and sorted(values.shape[1:])[-2] >= MIN_CAMERA_SIDE


def _to_frames(values: Array) -> Array:
    """Channels last, and uint8 if that is lossless: Diffusion Policy stores 0 to 255 as float32.

    A mask of 0 and 1 becomes float32, because a policy multiplies such floats by 255 for a uint8 camera.
    """
    frames = values[..., None] if values.ndim == 3 else values
    if frames.shape[1] < frames.shape[3] and frames.shape[1] < MIN_CAMERA_SIDE:
        frames = frames.transpose(0, 2, 3, 1)
    if all(chunk.max() <= 1 for _, chunk in iter_chunks(frames)):
        return map_chunks(lambda chunk: chunk.astype(np.float32, copy=False), frames)
    if frames.dtype != np.uint8 and all(
        chunk.min() >= 0 and chunk.max() <= 255 and not (chunk % 1).any() for _, chunk in iter_chunks(frames)
    ):
        return map_chunks(lambda chunk: chunk.astype(np.uint8), frames)
    return frames


def _limit_size(frames: Array) -> Size:
    height, width = frames.shape[1:3]
    ratio = max(1, max(height, width) / MAX_CAMERA_SIDE)
    return math.ceil(height / ratio), math.ceil(width / ratio)


def _select_episodes(episode_count: int, split: str) -> Array:
    is_held_out: Array = np.arange(1, episode_count + 1) % VALIDATION_INTERVAL == 0
    if split == "train":
        return ~is_held_out
    if not is_held_out.any():
        log.warning(f"With under {VALIDATION_INTERVAL} episodes none is held out, so scores use them all.")
        return ~is_held_out
    return is_held_out
