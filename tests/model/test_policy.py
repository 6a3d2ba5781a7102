from unittest import mock

import numpy as np
import pytest
import torch

import isofm
from isofm.conditions.collection import ConditionEncoders
from isofm.conditions.state import compute_state_features
from isofm.data import read
from isofm.data.recording_layout import RecordingLayout
from isofm.model.policy import Policy
from isofm.nets.image_conditions import ImageEmbedding
from isofm.processors import create_processor


@pytest.fixture(scope="module")
def recording():
    """A setpoint 5 above the position, a gripper that is 0.1 or 0.7 at random in each episode, a constant."""
    rng, time = np.random.default_rng(0), np.tile(np.arange(4), 400)
    position = rng.uniform(0, 500, 400).repeat(4) + 5 * time
    action = np.c_[
        position + 5 + rng.normal(0, 0.1, 1600), np.resize([0.1, 0.7], 400).repeat(4), 0 * time + 0.3
    ]
    observations = {"position": position, "angle": (position / 10) % (2 * np.pi)}
    return observations | {"action": action.astype(np.float32), "episode_ends": np.arange(4, 1601, 4)}


@pytest.fixture(scope="module")
def generator(recording):
    return isofm.train(recording, net="seq-tiny", updates=300, batch_size=128, horizon=4, n_action_steps=2)


def test_discrete_and_constant_dimensions_are_exact(generator):
    position = np.linspace(50, 450, 4000)
    action = generator.policy(seed=0).select_action(
        {"position": position, "angle": position / 10 % (2 * np.pi)}
    )
    assert set(action[:, 1]) == {np.float32(0.1), np.float32(0.7)}
    assert (action[:, 1] > 0.4).mean() == pytest.approx(0.5, abs=0.05)
    assert set(action[:, 2]) == {np.float32(0.3)}
    assert action[:, 0] == pytest.approx(position + 5, abs=1)


def test_padding_is_not_learned():
    """Episodes end at random, so the padding, a repeated action, would slow the learned ramp."""
    lengths = np.random.default_rng(0).integers(1, 5, 600)
    ramp = np.concatenate([start + np.arange(length) for start, length in enumerate(lengths)]).astype(float)
    recording = {"state": ramp, "action": ramp + 1, "episode_ends": lengths.cumsum()}
    generator = isofm.train(recording, net="seq-tiny", updates=200, batch_size=128, horizon=2, recipe="fm")
    chunks = generator.sample(500, steps=16, condition=[300, 301], seed=0)
    assert chunks.mean(0).ravel() == pytest.approx([302, 303], abs=0.1)  # 302.6 if the padding were learned


def test_select_action_executes_chunks_of_the_latest_history(generator):
    policy, buffer = generator.policy(seed=0), np.zeros(())
    chunks = np.arange(36.0).reshape(3, 1, 4, 3)
    with mock.patch.object(generator, "sample", side_effect=chunks) as sample:
        actions = []
        for position in (1, 2, 3, 4):
            if position == 4:
                policy.reset()
            buffer[...] = position  # environments may reuse their buffers
            actions.append(policy.select_action({"position": buffer, "angle": 0.5, "reward": None}).tolist())
    assert actions == [[0, 1, 2], [3, 4, 5], [12, 13, 14], [24, 25, 26]]
    histories = [call.kwargs["condition"]["vector"].tolist() for call in sample.call_args_list]
    assert histories == [[[0.5, 1, 0.5, 1]], [[0.5, 2, 0.5, 3]], [[0.5, 4, 0.5, 4]]]


def test_saved_and_exported_policies_give_the_same_actions(generator, recording, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    history = read(recording).condition[:7].astype(np.float32)
    expected = generator.sample(7, condition=history, seed=0)
    generator.save(tmp_path / "model.safetensors")
    isofm.load(tmp_path / "model.safetensors").policy().export(tmp_path / "policy.onnx")
    inputs = {"noise": generator.inputs(7, condition=history, seed=0)[0].cpu().numpy(), "condition": history}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    assert actions[..., 0] == pytest.approx(expected[..., 0], abs=1e-2)
    assert (actions[..., 1:] == expected[..., 1:]).all()


def test_camera_and_state_together_determine_the_action():
    rng = np.random.default_rng(0)
    is_bright, sign = rng.integers(2, size=(2, 400))
    frames = (rng.integers(0, 50, (400, 16, 16, 3)) + 200 * is_bright[:, None, None, None]).astype(np.uint8)
    recording = {
        "camera": frames,
        "sign": sign,
        "action": is_bright + 2 * sign,
        "episode_ends": np.arange(1, 401),
    }
    generator = isofm.train(recording, net="seq-tiny", updates=100, batch_size=32, horizon=1)
    policy = generator.policy(steps=16, seed=0)
    with mock.patch.object(
        ImageEmbedding, "forward", autospec=True, side_effect=ImageEmbedding.forward
    ) as cnn:
        actions = policy.select_action({"camera": frames[:50], "sign": sign[:50]})
    assert cnn.call_count == 1
    assert (actions[:, 0] == recording["action"][:50]).mean() > 0.9
    as_in_lerobot = {"camera": torch.tensor(frames[:50]).permute(0, 3, 1, 2) / 255, "sign": sign[:50]}
    assert (generator.policy(steps=16, seed=0).select_action(as_in_lerobot) == actions).all()


def test_report_samples_with_the_reference_cameras(tmp_path):
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
    recording = {"camera": frames, "action": rng.random((40, 2)), "episode_ends": [20, 40]}
    isofm.train(recording, tmp_path / "run", net="seq-tiny", updates=2, batch_size=8, horizon=2)
    page = isofm.report(tmp_path / "run", tmp_path / "report.html", data=recording, steps=[1], n=10)
    assert "curvature" in page.read_text("utf-8")


def test_camera_encoder_removes_the_static_background():
    frames = np.full((64, 16, 16, 3), 255, np.uint8)
    frames[np.arange(64), :8, np.arange(64) % 16] = 0
    data = read({"camera": frames, "action": np.arange(64.0), "episode_ends": [64]}, n_obs_steps=1)
    encoders = ConditionEncoders(data.schema)
    encoders.fit(data)
    encoded = encoders.encode({"image_0": torch.tensor(frames)})["image_0"][:, :3]
    assert (encoded[:, :, 8:] == 0).all()
    assert encoded.std() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("recorded_dtype", [bool, np.uint8, np.float32])
def test_a_mask_reaches_the_network_as_in_training(recorded_dtype):
    masks = np.random.default_rng(0).integers(2, size=(8, 16, 16))
    data = read({"mask": masks.astype(recorded_dtype), "action": np.arange(8.0), "episode_ends": [8]})
    generator = mock.Mock(schema=data.schema, **{"sample.return_value": np.zeros((1, 16, 1))})
    for dtype in (bool, np.uint8, np.float32):
        Policy(generator, steps=1, n_action_steps=1, seed=0).select_action(masks[0].astype(dtype))
        assert (
            generator.sample.call_args.kwargs["condition"]["mask"] == data.condition_images["mask"][0]
        ).all()


def test_a_nearly_constant_state_dimension_is_not_magnified():
    state = np.random.default_rng(0).normal([0, 0.5], [1, 1e-6], (100, 2))
    data = read({"state": state, "action": np.zeros(100), "episode_ends": [100]}, n_obs_steps=1)
    encoders = ConditionEncoders(data.schema)
    encoders.fit(data)
    encoded = encoders.encode({"vector": torch.tensor([[1, 0.501]])})["vector"]
    assert encoded.abs().max() < 3


def test_fine_tuning_keeps_the_layout_of_the_parent(generator, tmp_path):
    generator.save(path := tmp_path / "model.safetensors")
    rng = np.random.default_rng(0)  # no angle wraps around, and no action is a setpoint or discrete
    observations = {name: rng.random(40) for name in ("position", "angle", "reward")}
    recording = observations | {"action": rng.random((40, 3)), "episode_ends": [40]}
    settings = {"init": str(path), "updates": 2, "batch_size": 8}
    tuned = isofm.train(recording, n_action_steps=1, **settings)
    assert tuned.schema.recording == generator.schema.recording.model_copy(update={"n_action_steps": 1})
    assert len(np.unique(tuned.sample(50, condition=[0.5] * 4, seed=0)[..., 1])) > 8
    with pytest.raises(isofm.IsofmError, match=r"has the shape \(4, 3\)"):
        isofm.train(recording, horizon=8, **settings)


def test_validation_scores_use_held_out_episodes(recording):
    with mock.patch("isofm.training.validation.evaluate", wraps=isofm.evaluate) as evaluate:
        isofm.train(recording, net="seq-tiny", updates=2, horizon=3, eval_count=1, eval_samples=20)
    assert (evaluate.call_args.args[1].examples == read(recording, horizon=3, split="test").examples).all()


def test_processor_round_trip(recording):
    data = read(recording)
    processor = create_processor(data.schema).fit(data)
    actions, history = torch.tensor(data.examples), torch.tensor(data.condition)
    x = processor.encode_relative(actions, history)
    assert x[..., :2].std(0) == pytest.approx(1, abs=0.01)
    assert torch.allclose(processor.decode_relative(x, history), actions, atol=1e-4)


def test_state_features_are_continuous_where_an_angle_wraps():
    layout = RecordingLayout(
        n_obs_steps=2, n_action_steps=1, states={"state": (3,)}, angle_periods={2: 360}, anchors={0: 0}
    )
    history = torch.tensor([[1, 2, 350, 3, 5, 359.999], [1, 2, 350, 3, 5, 0.001]])
    before, after = compute_state_features(history, layout)
    assert torch.allclose(before, after, atol=1e-3)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"position": 1}, "lacks 'angle'"),
        (np.zeros(2), "Pass a dict of 'angle', 'position'"),
        ({"position": np.nan, "angle": 0}, "finite numbers"),
        ({"position": np.zeros((2, 3)), "angle": 0}, r"must have shape \(1,\)"),
        ({"position": np.zeros(3), "angle": 0}, "differ in their batch shapes"),
        ({"position": np.zeros(3), "angle": np.zeros(3)}, "Call `reset` first"),
    ],
)
def test_invalid_observations_are_rejected(generator, observation, message):
    policy = generator.policy()
    policy.select_action({"position": 1, "angle": 0})
    with pytest.raises(isofm.IsofmError, match=message):
        policy.select_action(observation)


def test_a_policy_needs_a_recording_and_enough_predicted_actions(generator):
    with pytest.raises(isofm.IsofmError, match="exceeds the 4 actions"):
        generator.policy(n_action_steps=5)
    with pytest.raises(isofm.IsofmError, match="Train on a recording"):
        isofm.train("moons", updates=2, net="mlp-tiny").policy()
