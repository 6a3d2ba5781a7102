import errno
from pathlib import Path

import pytest

from isofm import IsofmError
from isofm.utils.files import expand_path, write_atomically, write_text


def test_interrupted_write_keeps_the_previous_file_and_removes_the_temporary(tmp_path):
    path = tmp_path / "new directory" / "file"
    with write_atomically(path) as temporary:
        temporary.write_text("first")
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary:
        temporary.write_text("sec")
        raise KeyboardInterrupt
    assert [file.read_text() for file in path.parent.iterdir()] == ["first"]


def test_a_failed_write_names_its_path_and_keeps_its_errno(tmp_path):
    with pytest.raises(IsofmError, match=r"write '.*out\.csv': No space left\.$") as error:  # noqa: SIM117
        with write_atomically(tmp_path / "out.csv"):
            raise OSError(errno.ENOSPC, "No space left")
    assert isinstance(error.value, OSError) and error.value.errno == errno.ENOSPC


def test_a_file_among_the_parents_is_named(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(IsofmError, match=r"out\.csv': '.*notes' is not a directory"):
        write_text(tmp_path / "notes/samples/out.csv", "")


def test_only_a_home_directory_is_expanded():
    assert [expand_path("~/a"), expand_path("~$draft.csv")] == [Path.home() / "a", Path("~$draft.csv")]
