"""Directories that contain a recording: LeRobot datasets, and Diffusion Policy's Zarr replay buffers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isofm.data.recordings import FRAMES_PER_CHUNK, select_observations
from isofm.data.storage import Array, concatenate_on_disk
from isofm.utils.errors import IsofmError, import_optional


def read_recording_directory(directory: Path, skip_columns: Sequence[str]) -> dict[str, Any] | None:
    """Return the arrays of a recording by key, or None if `directory` is in neither layout."""
    if (directory / "meta/episode_ends").is_dir():
        return _read_replay_buffer(directory, skip_columns)
    info_path = directory / "meta/info.json"
    if info_path.is_file() and b"codebase_version" in info_path.read_bytes():
        import_optional("pyarrow", "tables")
        from isofm.data.lerobot import read_lerobot

        return read_lerobot(directory, skip_columns)
    return None


def _read_replay_buffer(directory: Path, skip_columns: Sequence[str]) -> dict[str, Any]:
    zarr = import_optional("zarr", "zarr")
    try:
        root = zarr.open_group(directory, mode="r")
        arrays = dict(root["data"].arrays())
        names = ["action", *select_observations(arrays, skip_columns)]
        loaded = {name: _load_array(arrays[name]) for name in names}
        return dict.fromkeys(arrays) | loaded | {"episode_ends": root["meta/episode_ends"][:]}
    except IsofmError:
        raise
    except (LookupError, RuntimeError, ValueError) as error:
        raise IsofmError(f"{str(directory)!r} is not a valid Zarr replay buffer: {error!r}") from error


def _load_array(array: Any) -> Array:
    starts = range(0, array.shape[0], FRAMES_PER_CHUNK)
    return concatenate_on_disk(array[start : start + FRAMES_PER_CHUNK] for start in starts)
