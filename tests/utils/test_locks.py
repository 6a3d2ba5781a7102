import errno
import os

import pytest

from isofm import IsofmError
from isofm.utils.locks import lock_path


@pytest.mark.parametrize("flock_errno", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_lock_excludes_others_and_leaves_no_file_once_released(tmp_path, monkeypatch, flock_errno):
    def fail_flock(*_):
        raise OSError(flock_errno, os.strerror(flock_errno))

    if flock_errno:
        monkeypatch.setattr("fcntl.flock", fail_flock)
    arguments = tmp_path, tmp_path / ".lock"
    for _ in range(2):
        with lock_path(*arguments), pytest.raises(IsofmError, match="Another command"), lock_path(*arguments):
            pass
    assert not list(tmp_path.iterdir())
