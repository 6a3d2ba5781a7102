import io
import json

import numpy as np
import pytest
from PIL import Image

from isofm import IsofmError
from isofm.data import read


def create_recording(ends=(3, 8)):
    """Each value identifies its row."""
    rows = np.arange(ends[-1], dtype=np.float32)[:, None]
    frames = np.broadcast_to(rows.astype(np.uint8)[..., None, None], (len(rows), 16, 20, 3)).copy()
    return {"action": 100 + rows, "state": rows * [1, -1], "camera": frames, "episode_ends": np.array(ends)}


def write_lerobot(directory, recording, camera_dtype="image"):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {
        "action": {"dtype": "float32", "shape": [1]},
        "observation.state": {"dtype": "float64", "shape": [2]},
        "observation.images.top": {"dtype": camera_dtype, "shape": [16, 20, 3]},
        "next.reward": {"dtype": "float32", "shape": [1]},
        **{name: {"dtype": "int64", "shape": [1]} for name in ("episode_index", "frame_index")},
    }
    (directory / "meta").mkdir(parents=True)
    (directory / "meta/info.json").write_text(json.dumps({"codebase_version": "v3.0", "features": features}))
    (directory / "data/chunk-000").mkdir(parents=True)
    for episode, rows in enumerate(np.split(np.arange(8), recording["episode_ends"][:-1])):
        columns = {
            "action": recording["action"][rows, 0],  # LeRobot stores shape (1,) as a scalar
            "observation.state": pa.array(recording["state"][rows].tolist(), pa.list_(pa.float64(), 2)),
            "next.reward": np.zeros(len(rows)),
            "episode_index": np.full(len(rows), episode),
            "frame_index": np.arange(len(rows)),
        }
        if camera_dtype == "image":
            cells = [{"bytes": encode_png(frame), "path": ""} for frame in recording["camera"][rows]]
            columns["observation.images.top"] = cells
        pq.write_table(pa.table(columns), directory / f"data/chunk-000/file-{episode:03}.parquet")
    return directory


def encode_png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_windows_stay_within_their_episode():
    data = read(create_recording(), horizon=3)
    assert (data.examples[..., 0] - 100).tolist() == [
        [0, 1, 2], [1, 2, 2], [2, 2, 2], [3, 4, 5], [4, 5, 6], [5, 6, 7], [6, 7, 7], [7, 7, 7],
    ]  # fmt: skip
    assert data.lengths.tolist() == [3, 2, 1, 3, 3, 3, 2, 1]
    history = np.array([[0, 0], [0, 1], [1, 2], [3, 3], [3, 4], [4, 5], [5, 6], [6, 7]])
    assert (data.condition[:, ::2] == history).all() and (data.condition[:, 1::2] == -history).all()
    assert (data.condition_images["camera"] == history.repeat(3, axis=1)[:, None, None]).all()


def test_validation_holds_out_whole_episodes():
    recording = create_recording(range(5, 201, 5))
    train, test = (set(read(recording, split=split).examples.ravel() - 100) for split in ("train", "test"))
    assert test == {*range(95, 100), *range(195, 200)}
    assert train == set(range(200)) - test


@pytest.mark.parametrize("source", ["npz", "channels-first", "lerobot", "zarr-2", "zarr-3"])
def test_every_format_gives_the_same_examples(tmp_path, source):
    recording = create_recording()
    expected = read(recording)
    if source == "lerobot":
        path = write_lerobot(tmp_path / "lerobot", recording)
    elif source.startswith("zarr"):
        path = tmp_path / "replay.zarr"
        root = pytest.importorskip("zarr").open_group(path, mode="w", zarr_format=int(source[-1]))
        for name, values in (recording | {"camera": recording["camera"].astype(np.float32)}).items():
            root.require_group("meta" if name == "episode_ends" else "data").create_array(name, data=values)
    else:
        if source == "channels-first":
            recording["camera"] = recording["camera"].transpose(0, 3, 1, 2)
        np.savez(path := tmp_path / "recording.npz", **recording)
    data = read(path)
    assert data.compute_fingerprint() == expected.compute_fingerprint()
    assert (data.lengths == expected.lengths).all()


def test_video_cameras_are_refused_by_name_unless_skipped(tmp_path):
    directory = write_lerobot(tmp_path / "lerobot", create_recording(), camera_dtype="video")
    with pytest.raises(IsofmError, match=r"'observation\.images\.top' are stored as video"):
        read(directory)
    layout = read(directory, skip_columns="observation.images.top").schema.recording
    assert (layout.states, layout.cameras) == ({"observation.state": (2,)}, {})


def test_a_recording_must_have_the_observations_of_like():
    recording = create_recording()
    like = read(recording, horizon=3, n_obs_steps=1, resolution=8).schema
    assert read(recording | {"reward": np.zeros(8)}, like=like).schema == like
    with pytest.raises(IsofmError, match=r"'state' has shape \(2,\) in the model, but \(3,\)"):
        read(recording | {"state": np.zeros((8, 3))}, like=like)
    recording["velocity"] = recording.pop("state")
    with pytest.raises(IsofmError, match="The model observes 'state'"):
        read(recording, like=like)


def test_angles_and_anchors_are_inferred():
    rng, time = np.random.default_rng(0), np.arange(400)
    position, flag = np.sin(time / 9), time // 7 % 2
    state = np.c_[
        time / 5 % (2 * np.pi), 3 * np.sin(time / 20), position, time * 7 % 360 - 180, 6 * flag, flag
    ]
    action = np.c_[0.1 * np.cos(time / 9), position + rng.normal(0, 0.05, 400), flag]
    layout = read({"state": state, "action": action, "episode_ends": [200, 400]}).schema.recording
    assert layout.angle_periods == {0: 2 * np.pi, 3: 360}
    assert layout.anchors == {1: 2}  # neither the velocity nor the binary command is a setpoint


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"episode_ends": [3, 5]}, {}, "cumulative sum"),
        ({"episode_ends": [3, 3, 8]}, {}, "increasing integers"),
        ({"episode_ends": np.array([5, 3, 8], np.uint8)}, {}, "increasing integers"),
        ({"episode_ends": None}, {}, "no `episode_ends`"),
        ({"state": None, "camera": None}, {}, "no observations"),
        ({"fps": np.array(10)}, {}, "'fps' is int64 of shape"),
        ({"state": np.full((8, 2), np.nan)}, {}, r"state\[0, 0\] is NaN"),
        ({"action": np.zeros((8, 4, 2))}, {}, "must be N x A"),
        ({}, {"horizon": 4, "n_action_steps": 5}, "exceeds the 4 actions"),
        ({}, {"skip_columns": "camra"}, "Did you mean 'camera'"),
        ({}, {"unconditional": True}, "conditions are its observations"),
        ({"action": None, "episode_ends": None}, {"horizon": 4}, "applies to a recording"),
    ],
)
def test_invalid_recordings_are_rejected(changes, options, message):
    arrays = {name: values for name, values in (create_recording() | changes).items() if values is not None}
    with pytest.raises(IsofmError, match=message):
        read(arrays, **options)
