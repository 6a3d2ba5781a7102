"""No command destroys a user's files, or adds samples to training data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import isofm
from isofm.model.sampler import Sampler

TINY = "--net mlp-tiny --updates 2 --batch-size 4 --coupling independent --post-training 0"


@pytest.fixture
def table_run(run_isofm):
    Path("d.csv").write_text("a,b\n" + "".join(f"{row / 3},{row**2 / 7}\n" for row in range(20)))
    assert run_isofm(f"train d.csv --out r {TINY}") is None


def create_images(directory):
    Path(directory, "cat").mkdir(parents=True)
    for shade in range(4):
        Image.new("L", (4, 4), shade * 60).save(f"{directory}/cat/{shade}.png")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("sample r -n 3 --out d.csv", []),
        ("sample r -n 3 --out r/../mine.npz", ["mine.npz"]),
        ("export r --out mine.onnx", ["mine.onnx"]),
        ("report r --out index.html", ["index.html"]),
        (f"compare moons --out mine {TINY}", ["mine/results.json"]),
        (f"compare moons --out mine {TINY}", ["mine/report.html"]),
        ("demo --out mine", ["mine/samples.png"]),
        ("reproduce --out mine", ["mine/figure-4b.png"]),
        (f"train moons --out mine {TINY}", ["mine/config.toml", "mine/run.json", "mine/metrics.jsonl"]),
        (f"train moons --out mine {TINY}", ["mine/config.toml", "mine/run.json", "mine/model.safetensors"]),
        (f"train moons --out mine {TINY}", ["mine/run.json", "mine/.lock"]),
    ],
)
def test_a_users_files_are_refused_before_any_work(run_isofm, table_run, command, names):
    for path in map(Path, names):
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"data": "mine", "fingerprint": 1}')
    before = read_files()
    assert "--overwrite" in run_isofm(command)
    assert read_files() == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("sample r -n 3 --out s.csv", "s.csv"),
        ("report r -n 8 --steps 1 --out index.html", "index.html"),
        (f"compare moons --recipes fm -n 8 --steps 1 --out mine {TINY}", "mine/results.json"),
        (f"train moons --out mine {TINY}", "mine/config.toml"),
    ],
)
def test_overwrite_replaces_a_users_file_and_a_repeat_does_not_need_it(run_isofm, table_run, command, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("original")
    assert run_isofm(f"{command} --overwrite") is None and Path(name).read_text("utf-8") != "original"
    assert run_isofm(command) is None
    assert not list(Path().rglob(".*"))


def test_samples_are_the_users_once_trained_on_but_not_once_scored(run_isofm, table_run):
    command = "sample r -n 20 --out s.csv"
    assert run_isofm(command) is run_isofm("eval s.csv --data d.csv") is run_isofm(command) is None
    assert run_isofm(f"train s.csv --out second {TINY}") is None
    shutil.rmtree("second")
    assert "trained on" in run_isofm(command)


def test_save_replaces_only_its_own_file(table_run):
    generator = isofm.load("r")
    for _ in range(2):
        generator.save("saved.safetensors")
    for name in ("d.csv", "r/model.safetensors"):
        with pytest.raises(isofm.IsofmError, match="`overwrite=True`"):
            generator.save(name)
    generator.save("d.csv", overwrite=True)
    assert Path("d.csv").read_bytes() == Path("r/model.safetensors").read_bytes()


def test_overwrite_replaces_a_run_only_once_the_new_one_is_valid(run_isofm, table_run):
    Path("r/notes.txt").write_text("notes")
    before = read_files()
    assert "multiple of 3" in run_isofm(f"train moons --out r {TINY} --overwrite --accumulate 3")
    assert "would replace" in run_isofm(f"train d.csv --out r {TINY} --overwrite --init r")
    assert read_files() == before
    assert run_isofm(f"train moons --out r {TINY} --overwrite") is None
    assert run_isofm(f"train moons --out new {TINY}") is None
    assert Path("r/model.safetensors").read_bytes() == Path("new/model.safetensors").read_bytes()
    assert Path("r/notes.txt").exists() and len(Path("r/metrics.jsonl").read_text().splitlines()) == 1


def test_nothing_generated_is_written_into_a_training_directory(run_isofm, cache):
    create_images("photos"), create_images("other")
    Path("link").symlink_to("photos")
    assert run_isofm(f"train photos --out r {TINY}") is run_isofm(f"train other --out s {TINY}") is None
    before = read_files()
    for command in (
        "sample s -n 1 --out photos/generated --overwrite",
        "sample s -n 1 --out link/cat/grid.png",
        f"train other --out photos/run {TINY}",
        "demo --out photos/demo",
        "reproduce --out photos/study",
    ):
        assert "inside the data directory" in run_isofm(command)
    for run in ("r", "r/model.safetensors"):
        shutil.rmtree(cache)
        assert "inside the data directory" in run_isofm(f"sample {run} -n 1 --out photos/generated")
    assert read_files() == before
    assert run_isofm("sample r -n 1 --out photos/../generated") is None


@pytest.mark.parametrize("command", ["sample r -n 4", f"train other {TINY}"])
def test_a_directory_that_received_samples_earlier_is_not_trained_on(run_isofm, command):
    create_images("photos"), create_images("other")
    assert run_isofm(f"train other --out r {TINY}") is run_isofm(f"{command} --out photos/new") is None
    assert "holds samples that isofm generated: 'new/" in run_isofm(f"train photos --out s {TINY}")


def test_a_directory_of_samples_alone_is_trained_on(run_isofm):
    create_images("photos")
    assert run_isofm(f"train photos --out r {TINY}") is run_isofm("sample r -n 4 --out new/first") is None
    assert run_isofm(f"train new --out s {TINY}") is run_isofm(f"train new/first --out t {TINY}") is None


def test_every_path_expands_the_home_directory(run_isofm, table_run, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    Path("settings.toml").write_text("seed = 1")
    for command in (
        f"train ~/d.csv --out ~/s --init ~/r --config ~/settings.toml {TINY}",
        "sample ~/s -n 9 --out ~/s.npz",
        "eval ~/s --data ~/d.csv -n 9",
        "report ~/s --out ~/s.html -n 9 --steps 1",
        f"compare ~/d.csv --out ~/study --recipes fm -n 9 --steps 1 {TINY}",
    ):
        assert run_isofm(command) is None
    isofm.load("~/s").save("~/saved.safetensors")
    np.testing.assert_array_equal(
        *(isofm.load(name).sample(2, seed=0) for name in ("s", "~/saved.safetensors"))
    )
    assert not Path("~").exists()


def test_out_of_memory_on_the_cpu_names_the_batch_size(run_isofm, table_run, monkeypatch):
    monkeypatch.setattr(Sampler, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert (
        run_isofm("sample r -n 9 --out s.npz")
        == "9 samples at once do not fit in memory. Lower --batch-size.\n"
    )
