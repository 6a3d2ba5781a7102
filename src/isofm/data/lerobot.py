"""LeRobot dataset directories, versions 2 and 3: `meta/info.json`, and Parquet files under `data/`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from isofm.data.decoding import decode_images_cached
from isofm.data.options import ImageOptions
from isofm.data.recordings import select_observations
from isofm.data.storage import Array
from isofm.data.tables import iter_parquet_batches
from isofm.utils.errors import IsofmError, format_names, format_parameter


def read_lerobot(directory: Path, skip_columns: Sequence[str]) -> dict[str, Any]:
    """Return the arrays of a recording. A skipped observation maps to None, and is not read."""
    try:
        return _read_arrays(directory, skip_columns)
    except IsofmError:
        raise
    except (pa.ArrowException, AttributeError, LookupError, TypeError, ValueError) as error:
        raise IsofmError(f"{str(directory)!r} is not a valid LeRobot dataset: {error!r}") from error


def _read_arrays(directory: Path, skip_columns: Sequence[str]) -> dict[str, Any]:
    info = json.loads((directory / "meta/info.json").read_bytes())
    features = info["features"]
    candidates = [name for name in features if name.startswith("observation")]
    if info.get("total_tasks", 1) > 1:  # otherwise the policy would mix the tasks
        candidates.append("task_index")
    names = select_observations(candidates, skip_columns)
    if videos := [name for name in names if features[name]["dtype"] == "video"]:
        raise IsofmError(
            f"The camera(s) {format_names(videos)} are stored as video, which isofm does not decode. Convert "
            f"them to images, or train without them by naming them in {format_parameter('skip_columns')}."
        )
    files = sorted(directory.glob("data/*/[!.]*.parquet"))
    if not files:
        raise IsofmError(f"There are no Parquet files in {str(directory / 'data')!r}. Download them too.")

    cameras = [name for name in names if features[name]["dtype"] == "image"]
    columns = ["action", "episode_index", "frame_index", *(name for name in names if name not in cameras)]
    table = pa.concat_tables(pq.read_table(file, columns=columns) for file in files)
    arrays = {name: np.array(table[name].to_pylist(), features[name]["dtype"]) for name in columns}
    episodes, frames = arrays.pop("episode_index"), arrays.pop("frame_index")
    # A gap in the frames also ends an episode, so that no window spans it.
    is_boundary = (np.diff(episodes) != 0) | (np.diff(frames) != 1)
    if ((np.diff(episodes) == 0) & (np.diff(frames) < 1)).any():
        raise IsofmError(f"The rows in {str(directory / 'data')!r} are not in the order of `frame_index`.")
    return {
        **dict.fromkeys(candidates),
        **arrays,
        **{name: _decode_camera(directory, files, name, features[name]) for name in cameras},
        "episode_ends": np.flatnonzero(np.r_[is_boundary, True]) + 1,
    }


def _decode_camera(directory: Path, files: list[Path], name: str, feature: dict[str, Any]) -> Array:
    def iter_encoded_images() -> Iterator[bytes]:
        for batch in iter_parquet_batches(files, batch_size=64, columns=[name]):
            yield from ((cell or {}).get("bytes") or b"" for cell in batch.column(0).to_pylist())

    first, second, third = feature["shape"]
    size = (second, third) if first < min(second, third) else (first, second)
    decoded = decode_images_cached(iter_encoded_images, ImageOptions(size), directory, files, variant=name)
    for row, reason in decoded.failures.items():
        raise IsofmError(f"Cannot read the frame of {name!r} in data row {row + 1:,}: {reason}")
    return decoded.pixels
