"""The commands that read a run, on runs with condition images, and on runs that were edited or moved."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import isofm
from isofm.data import read

TINY = "--net unet-tiny --updates 2 --batch-size 4 --coupling independent --post-training 0"
SCORING = "--features pixels -n 4 --steps 1"
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)


def save_images(directory, images):
    Path(directory).mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{directory}/{index}.png")


@pytest.fixture(autouse=True)
def _skip_geometry_figures(monkeypatch):
    monkeypatch.setattr("isofm.studies.comparison_page.build_geometry_figures", lambda *_: [])


@pytest.fixture
def paired_run(run_isofm):
    save_images("large", IMAGES)
    save_images("small", IMAGES[:, ::2, ::2])
    assert run_isofm(f"train large --condition-images small/ --out run {TINY}") is None


@pytest.mark.usefixtures("paired_run")
def test_a_run_finds_its_condition_images_from_any_working_directory(run_isofm, monkeypatch):
    monkeypatch.chdir("run")
    assert run_isofm(f"eval . --data ../large {SCORING}") is None
    assert run_isofm(f"report . --out ../page.html {SCORING}") is None
    assert run_isofm("train ../large --out . --updates 3") is None


@pytest.mark.usefixtures("paired_run")
def test_a_run_resumes_with_moved_condition_images(run_isofm):
    Path("moved").mkdir()
    Path("small").rename("moved/small")
    assert run_isofm("train large --condition-images moved/small --out run --updates 3") is None
    assert run_isofm(f"eval run --data large {SCORING}") is None


@pytest.mark.usefixtures("paired_run")
def test_other_data_is_not_paired_with_the_training_conditions(run_isofm):
    save_images("other", IMAGES[::-1])
    save_images("other_small", IMAGES[::-1, ::2, ::2])
    for command in ("eval run", "report run --out page.html"):
        assert "--condition-images" in run_isofm(f"{command} --data other {SCORING}")
        assert run_isofm(f"{command} --data other --condition-images other_small {SCORING}") is None
    message = run_isofm(f"compare large --condition-images small --reference other --out study {TINY}")
    assert "--reference-condition-images" in message


@pytest.mark.usefixtures("paired_run")
def test_condition_directories_are_training_data(run_isofm):
    message = run_isofm("sample run --condition small/0.png --out small/generated")
    assert "inside the data directory" in message


def test_one_npz_gives_every_condition_and_a_report_shows_fields_as_images(run_isofm, monkeypatch):
    vectors = np.arange(8.0).reshape(4, 2)
    np.savez(
        "flow.npz", data=IMAGES[..., 0] / 7, condition=vectors, condition_images_wall=IMAGES[..., 1] > 99
    )
    assert run_isofm(f"train flow.npz --out run {TINY}") is None
    assert run_isofm("sample run --condition flow.npz --out samples.npz") is None
    np.testing.assert_array_equal(np.load("samples.npz")["condition"], vectors)
    rows = []
    monkeypatch.setattr("isofm.studies.plots.plot_samples", lambda panels: rows.extend(panels) or b"")
    assert run_isofm(f"report run --out page.html {SCORING}") is None
    assert {(panel.shape[1:], panel.dtype.name) for panel in rows[0].samples.values()} == {
        ((8, 8, 1), "uint8")
    }


def test_fine_tuning_accepts_segmentation_maps_with_fewer_categories(run_isofm):
    maps = (IMAGES[:, :4, :4, 0] % 4).repeat(2, axis=1).repeat(2, axis=2)
    save_images("all", maps)
    save_images("fewer", maps % 3)
    assert run_isofm(f"train all --out parent {TINY}") is None
    assert run_isofm(f"train fewer --init parent --out run {TINY}") is None
    assert run_isofm("train fewer --out run --updates 3") is None
    assert isofm.load("run").schema.category_ids == (0, 1, 2, 3)


def test_config_comments_are_kept_and_edited_settings_are_rejected(run_isofm):
    assert run_isofm("train moons --out run --net mlp-tiny --updates 2 --post-training 0") is None
    config = Path("run/config.toml")
    config.write_text("# first try\n" + config.read_text().replace("updates = 2", "updates = 3  # edited"))
    assert run_isofm("train moons --out run") is None
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["update"] == 3
    assert run_isofm("train moons --out run --updates 4") is None
    assert {"# first try", "updates = 4  # edited"} <= set(config.read_text().splitlines())
    config.write_text(config.read_text().replace("mlp-tiny", "mlp-s"))
    assert "was edited: --net mlp-s (it was mlp-tiny)" in run_isofm("train moons --out run --updates 5")


def test_a_test_split_without_any_label_is_read_unlabeled(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    images = list(map(Image.fromarray, IMAGES))
    splits = {
        split: datasets.Dataset.from_dict({"image": images, "label": labels}, features)
        for split, labels in {"train": [0, 1, 0, 1], "test": [-1] * 4}.items()
    }
    for split, dataset in splits.items():
        dataset.to_parquet(tmp_path / "hub" / f"{split}.parquet")
    for source in (tmp_path / "hub", datasets.DatasetDict(splits)):
        data = read(source, split="test")
        assert (len(data), data.labels) == (4, None)
    with pytest.raises(isofm.IsofmError, match="all of them"):
        read(splits["test"])
