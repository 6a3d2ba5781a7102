"""Closed-loop control with a model of action chunks."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from isofm.data import Schema
from isofm.data.decoding import resize_images
from isofm.data.numeric import to_numpy
from isofm.data.recordings import check_action_steps, concatenate_states, stack_history
from isofm.data.storage import Array
from isofm.flow.checks import check_integer
from isofm.utils.errors import IsofmError, format_names


class ChunkGenerator(Protocol):
    """The part of `Generator` that a policy uses."""

    @property
    def schema(self) -> Schema: ...
    @property
    def sample(self) -> Callable[..., Array]: ...
    @property
    def export(self) -> Callable[..., None]: ...


class Policy:
    """Keeps the observation history and the queue of actions. Create one with `Generator.policy`."""

    def __init__(
        self, generator: ChunkGenerator, steps: int | None, n_action_steps: int | None, seed: int
    ) -> None:
        schema = generator.schema
        if schema.recording is None:
            raise IsofmError(
                f"A policy needs a model of actions, but this one learned {schema.kind} data. "
                "Train on a recording, which has `action` and `episode_ends`."
            )
        self.generator, self.steps, self.layout = generator, steps, schema.recording
        if n_action_steps is None:
            n_action_steps = self.layout.n_action_steps
        self.n_action_steps = check_integer("n_action_steps", n_action_steps, minimum=1)
        check_action_steps(self.n_action_steps, horizon=schema.shape[0])
        self._rng = np.random.default_rng(check_integer("seed", seed, minimum=0))
        self._history: deque[dict[str, Array]] = deque(maxlen=self.layout.n_obs_steps)
        self._actions: deque[Array] = deque()
        self._batch_shape: tuple[int, ...] | None = None

    def reset(self) -> None:
        """Discard the history and the queued actions. Call it whenever the environment is reset."""
        self._history.clear()
        self._actions.clear()
        self._batch_shape = None

    def select_action(self, observation: Mapping[str, ArrayLike] | ArrayLike) -> Array:
        """Return the next action. Call it at every timestep; it samples a chunk when its queue is empty.

        Args:
            observation: The recording's observations by name, or the array alone if there is only one.
                Other keys are ignored. For B environments, each has a leading axis of size B. A frame is
                (H, W, C) or (C, H, W); for a uint8 camera, floats up to 1 are multiplied by 255.

        Returns:
            (A,) or (B, A), in the units and dtype of the recording's `action`.
        """
        current, batch_shape = self._parse_observation(observation)
        if self._batch_shape not in (None, batch_shape):
            raise IsofmError(
                f"The batch shape changed from {self._batch_shape} to {batch_shape}. Call `reset` first."
            )
        self._batch_shape = batch_shape
        self._history.extend([current] * (1 if self._history else self.layout.n_obs_steps))
        if not self._actions:
            self._actions.extend(self._sample_chunk(math.prod(batch_shape)).swapaxes(0, 1))
        return self._actions.popleft().reshape(*batch_shape, -1)

    def export(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the map from noise and history to a chunk, normalization included, to an .onnx file."""
        self.generator.export(path, steps=self.steps, overwrite=overwrite)

    def _sample_chunk(self, batch_size: int) -> Array:
        condition = {}
        if self.layout.states:
            states = [{name: step[name] for name in self.layout.states} for step in self._history]
            condition["vector"] = np.hstack([concatenate_states(step, batch_size) for step in states])
        for camera in self.generator.schema.condition_images:
            frames = [resize_images(step[camera.name], camera.shape[:2]) for step in self._history]
            condition[camera.name] = stack_history(np.stack(frames, axis=1))
        seed = int(self._rng.integers(2**62))
        chunk = self.generator.sample(batch_size, steps=self.steps, condition=condition, seed=seed)
        return chunk[:, : self.n_action_steps]

    def _parse_observation(self, observation: Any) -> tuple[dict[str, Array], tuple[int, ...]]:
        """Copies of the observations, each with a batch axis, and the batch shape: () or (B,)."""
        shapes = self.layout.states | self.layout.cameras
        if not isinstance(observation, Mapping):
            observation = dict.fromkeys(shapes, observation) if len(shapes) == 1 else {}
        if missing := [name for name in shapes if name not in observation]:
            raise IsofmError(
                f"The observation lacks {format_names(missing)}. Pass a dict of {format_names(list(shapes))}."
            )
        dtypes = {camera.name: camera.dtype for camera in self.generator.schema.condition_images}
        parsed, batch_shapes = {}, set()
        for name, shape in shapes.items():
            values = _match_shape(name, to_numpy(observation[name]), shape, is_camera=name in dtypes)
            batch_shapes.add(values.shape[: -len(shape)])
            values = values.reshape(-1, *shape)
            # Environments may reuse their buffers, so both branches copy.
            parsed[name] = _convert_frames(name, values, dtypes[name]) if name in dtypes else values.copy()
        if len(batch_shapes) > 1:
            raise IsofmError(f"The observations differ in their batch shapes: {sorted(batch_shapes)}.")
        return parsed, batch_shapes.pop()


def _match_shape(name: str, values: Array, shape: tuple[int, ...], is_camera: bool) -> Array:
    """`values` as (*shape) or (B, *shape)."""
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise IsofmError(f"The observation {name!r} must contain only finite numbers.")
    candidates = [values, values[..., None]]  # a scalar, or a frame without a channel axis
    if is_camera and values.ndim >= 3:
        candidates.append(np.moveaxis(values, -3, -1))
    for candidate in candidates:
        if candidate.size and shape in (candidate.shape, candidate.shape[1:]):
            return candidate
    raise IsofmError(
        f"The observation {name!r} must have shape {shape}, with or without a batch axis; got {values.shape}."
    )


def _convert_frames(name: str, frames: Array, dtype: str) -> Array:
    if dtype != "uint8":
        if frames.dtype == np.uint8 and frames.max() > 1:
            raise IsofmError(f"The camera {name!r} was recorded as {dtype}. Pass frames in those units.")
        return frames.astype(dtype)
    if frames.dtype.kind == "f":
        frames = (frames * 255 if frames.max() <= 1 else frames).round()
    if frames.min() < 0 or frames.max() > 255:
        raise IsofmError(
            f"The camera {name!r} must range over 0 to 255, or 0 to 1; "
            f"got {frames.min():g} to {frames.max():g}."
        )
    return frames.astype(np.uint8)
