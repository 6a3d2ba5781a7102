"""Fine-tuning with `init`. A learning rate near zero shows the weights that a run starts from."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import isofm
from isofm import IsofmError
from isofm.training.api import plan

RNG = np.random.default_rng(0)
FROZEN = {"learning_rate": 1e-12, "seed": 1}
SETTINGS = {"batch_size": 4, "updates": 2, "coupling": "independent", "device": "cpu", "precision": "float32"}
CENTERS = {"coat": -4, "shirt": 0, "sneaker": 4}


def create_points(classes, low=0, high=1, count=300):
    labels, condition = np.arange(count) % len(classes), RNG.uniform(low, high, (count, 1))
    centers = np.array([CENTERS.get(name, 2) for name in classes])[labels, None]
    return {"data": centers + condition, "labels": labels, "classes": classes, "condition": condition}


def create_images(height, width, channels=1):
    return RNG.integers(0, 256, (12, height, width, channels), np.uint8)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    path = tmp_path_factory.mktemp("parent")
    settings = {"net": "mlp-tiny", "updates": 60, "batch_size": 32}
    isofm.train(create_points(list(CENTERS)), path, **SETTINGS | settings)
    return path


@pytest.mark.parametrize("steps", [1, 16], ids=["student", "flow"])
@pytest.mark.parametrize(
    "classes", [["sneaker", "coat", "shirt"], ["sneaker"], ["bag", "hat", "sneaker", "scarf"]], ids=str
)
def test_a_class_keeps_its_samples_under_other_classes_and_a_narrower_range(parent, classes, steps):
    child = isofm.train(create_points(classes, 0.4, 0.5), init=parent, **SETTINGS | FROZEN)
    request = {"label": "sneaker", "condition": [0.9], "steps": steps, "seed": 0}
    np.testing.assert_allclose(child.sample(8, **request), isofm.load(parent).sample(8, **request), atol=1e-4)


def test_new_classes_start_apart_near_the_unconditional_embedding(parent):
    child = isofm.train(create_points(["bag", "hat"]), init=parent, **SETTINGS | FROZEN)
    table, parent_table = (each.net.embedding.label.weight.detach() for each in (child, isofm.load(parent)))
    assert torch.cdist(table, parent_table).argmin(1).tolist() == [3, 3, 3]
    assert torch.pdist(table).min() > 0.5


def test_unlabeled_data_starts_from_the_unconditional_flow(parent):
    data = create_points(["coat"]) | {"labels": None, "classes": None}
    child = isofm.train(data, init=parent, **SETTINGS | FROZEN)
    x, t, condition = torch.randn(4, 1), torch.rand(4), {"vector": torch.randn(4, 2)}
    torch.testing.assert_close(child.net(x, t, condition), isofm.load(parent).net(x, t, condition))


def test_a_run_resumes_exactly_after_its_parent_is_deleted(parent, run, other_run, patch_updates, tmp_path):
    def exit_process(step):
        raise SystemExit

    data, init = create_points(["bag", "coat"]), shutil.copytree(parent, tmp_path / "parent")
    other_run.train(data, init=init)
    patch_updates([2], exit_process)
    with pytest.raises(SystemExit):
        run.train(data, init=init, checkpoint_seconds=1e-9)
    shutil.rmtree(init)
    run.train(data)
    assert run.read_model_bytes() == other_run.read_model_bytes()


@pytest.mark.parametrize(
    ("net", "old", "new"),
    [
        ("unet-tiny", (16, 16), (24, 32)),
        ("unet-tiny", (16, 16), (40, 40)),
        ("unet-tiny", (40, 40), (8, 8)),
        ("unet-tiny", (16, 16, 3), (16, 16, 1)),
        ("dit-tiny", (8, 8, 1), (12, 12, 3)),
    ],
)
def test_weights_carry_over_to_another_resolution_or_channel_count(tmp_path, monkeypatch, net, old, new):
    monkeypatch.setattr("isofm.training.validation.PREVIEW_COUNT", 0)
    settings = SETTINGS | {"recipe": "fm", "updates": 1}
    parent = isofm.train(create_images(*old), tmp_path, net=net, **settings)
    child = isofm.train(create_images(*new), init=tmp_path, **settings | FROZEN)
    assert child.sample(2, seed=0).shape[1:3] == new[:2]
    assert child.net.patch == parent.net.patch
    first_block = "blocks.0" if net == "dit-tiny" else "body.down_blocks.0"
    for name in ("embedding", first_block):
        torch.testing.assert_close(*(each.net.get_submodule(name).state_dict() for each in (child, parent)))
    assert child.net.head.bias.mean().item() == pytest.approx(parent.net.head.bias.mean().item(), abs=1e-9)
    if new == (40, 40):  # the parent's innermost blocks become the new level's, around a silent branch
        level, blocks = child.net.body.inner, parent.net.body.inner.blocks
        torch.testing.assert_close(level.up_blocks[0].state_dict(), blocks[1].state_dict())
        assert level.upsample.weight.abs().max() < 1e-9


def test_columns_in_another_order_are_matched_by_name(run, train):
    columns = {"a": RNG.random(20), "b": 100 + RNG.random(20)}
    run.train(pa.table(columns))
    generator = train(pa.table(dict(reversed(columns.items()))), init=run.path)
    (batch,) = generator.batches(8)
    assert generator.schema.columns == ("a", "b")
    assert batch.examples[:, 0].max() < 2 and batch.examples[:, 1].min() > 99


def test_another_network_or_condition_is_rejected(parent, train):
    data = create_points(["coat"])
    with pytest.raises(IsofmError, match="network mlp-tiny, and this run has mlp-s"):
        train(data, init=parent, net="mlp-s")
    with pytest.raises(IsofmError, match="condition size 1, and this run has 0"):
        train(data["data"], init=parent)


def test_a_custom_module_rejects_other_classes(run, train, data, create_module):
    run.train(net=create_module())
    with pytest.raises(IsofmError, match="labels by index"):
        train(data | {"classes": ["b", "a"]}, net=create_module(), init=run.path)


def test_a_format_1_run_resumes_with_its_saved_scaling(tmp_path):
    fixture = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/flow-map", tmp_path / "fixture")
    expected = isofm.load(fixture / "run").model.processor.state_dict()
    resumed = isofm.train(fixture / "data.npz", fixture / "run", device="cpu")
    torch.testing.assert_close(resumed.model.processor.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_condition_images_keep_their_scaling_at_another_resolution(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("isofm.training.validation.PREVIEW_COUNT", 0)
    settings = SETTINGS | {"recipe": "fm", "updates": 1, "net": "unet-tiny"}
    old, new = create_images(8, 8), create_images(12, 12) // 2
    parent = isofm.train({"images": old, "condition_images": old.astype(dtype)}, tmp_path, **settings)
    settings |= {"init": tmp_path, "net": None}
    child = isofm.train({"images": new, "condition_images": new.astype(dtype)}, **settings)
    values = torch.tensor(old.astype(dtype))
    torch.testing.assert_close(*(each.model.conditions.image_0.encode(values) for each in (child, parent)))
    with pytest.raises(IsofmError, match=r"condition images 1-channel .* has none"):
        isofm.train(new, **settings)


def test_new_classes_train_at_the_full_learning_rate_in_smaller_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("isofm.training.validation.PREVIEW_COUNT", 0)
    data = {"images": create_images(8, 8), "labels": np.array(["coat", "bag"] * 6)}
    isofm.train(data, tmp_path, net="unet-tiny", recipe="fm", **SETTINGS | {"updates": 1})
    known, new = (
        plan(data | {"labels": np.array([name] * 12)}, init=tmp_path, recipe="fm", minutes=1, device="cpu")
        for name in ("bag", "hat")
    )
    assert [(each.learning_rate, each.batch_size) for each in (known, new)] == [(0.003, 64), (0.01, 32)]
