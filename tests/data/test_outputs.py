"""Which existing files an output may replace, and what a failed or concurrent write leaves."""

import shutil
import signal

import numpy as np
import pytest

from isofm import IsofmError
from isofm.data import read, write
from isofm.data.outputs import write_output, write_output_bytes, write_output_directory
from isofm.data.provenance import register_training_data


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "user").mkdir()
    return tmp_path / "user"


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def write_images(path, count, overwrite=False, label="cat"):
    images = read({"images": np.zeros((count, 4, 4, 3), np.uint8), "labels": [label] * count})
    write([images], count, path, overwrite)


def test_own_output_and_an_empty_file_are_replaced_without_sidecar_files(directory):
    (path := directory / "out[1].csv").touch()
    for content in (b"first", b"second"):
        write_output_bytes(path, content, overwrite=False)
        assert path.read_bytes() == content and list_files(directory) == [path.name]


def replace_with_symlink(path, cache):
    path.symlink_to(path.rename(path.with_name("target")))


@pytest.mark.parametrize(
    "claim_file",
    [
        lambda path, cache: path.write_bytes(b"fir5t"),
        lambda path, cache: path.chmod(0o444),
        lambda path, cache: register_training_data(str(path), path.parent),
        lambda path, cache: shutil.rmtree(cache),
        replace_with_symlink,
    ],
    ids=["edited", "read-only", "trained-on", "no-record", "symlink"],
)
def test_a_file_that_became_the_users_needs_overwrite(directory, cache, claim_file):
    write_output_bytes(path := directory / "out.csv", b"first", overwrite=False)
    claim_file(path, cache)
    expected = path.read_bytes()
    with pytest.raises(IsofmError, match=r"out\.csv.*`overwrite=True`"):
        write_output_bytes(path, b"second", overwrite=False)
    assert path.read_bytes() == expected
    write_output_bytes(path, b"second", overwrite=True)
    assert path.read_bytes() == b"second"


def test_a_copy_of_an_output_is_the_users(directory):
    write_output_bytes(directory / "out.csv", b"first", overwrite=False)
    with pytest.raises(IsofmError, match="overwrite"):
        write_output_bytes(shutil.copy2(directory / "out.csv", directory / "kept.csv"), b"", overwrite=False)


def test_a_file_created_during_the_write_is_kept(directory):
    with pytest.raises(IsofmError, match="overwrite"), write_output(directory / "out") as temporary:
        temporary.write_text("samples")
        (directory / "out").write_text("notes")
    assert [path.read_text() for path in directory.iterdir()] == ["notes"]


def test_an_unusable_cache_does_not_fail_the_write(directory, cache):
    cache.write_text("not a directory")
    write_output_bytes(directory / "out", b"first", overwrite=False)
    assert (directory / "out").read_bytes() == b"first"


@pytest.mark.parametrize("name", ["samples", "samples.npz"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_the_second_of_two_concurrent_writers_is_rejected(directory, name, overwrite):
    images = read(np.zeros((2, 4, 4, 3), np.uint8))

    def iter_batches():
        yield images
        with pytest.raises(IsofmError, match="Another command"):
            write_images(directory / name, 1, overwrite)
        yield images

    write(iter_batches(), 4, directory / name)
    assert len(read(directory / name)) == 4


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "desktop.ini", "cat/.DS_Store"])
def test_a_directory_with_only_system_files_is_empty(directory, name):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text("system")
    write_images(directory, 1)
    assert set(list_files(directory)) == {name, "cat/000000.png"}


def test_overwriting_a_directory_removes_only_unchanged_samples(directory):
    write_images(directory, 3)
    with pytest.raises(IsofmError, match="not an empty directory"):
        write_images(directory, 1)
    (directory / "cat/000002.png").write_text("edited")
    (directory / "notes.txt").write_text("notes")
    write_images(directory, 1, overwrite=True, label="dog")
    assert list_files(directory) == ["cat/000002.png", "dog/000000.png", "notes.txt"]


@pytest.mark.parametrize("open_output", [write_output, write_output_directory])
def test_sigterm_leaves_no_temporary_files(directory, open_output):
    with pytest.raises(SystemExit, match="143"), open_output(directory / "out") as temporary:
        (temporary / "0.png" if temporary.is_dir() else temporary).write_text("partial")
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)
    assert not list_files(directory) and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_the_next_write_removes_the_temporary_files_of_a_killed_one(directory):
    for name in (".partial-1-a.npz", ".partial-1-other-a.npz", "images/.partial-samples/cat/000005.png"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    write_images(directory / "a.npz", 1)
    write_images(directory / "images", 1)
    assert list_files(directory) == [".partial-1-other-a.npz", "a.npz", "images/cat/000000.png"]
