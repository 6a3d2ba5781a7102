"""Mutual exclusion between commands that write to one path."""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from isofm.utils.errors import IsofmError, format_parameter
from isofm.utils.files import translate_write_errors
from isofm.utils.signals import exit_on_sigterm

# As Lustre, NFS and SMB mounts report it. filelock's own fallback covers only the first.
NO_FLOCK_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def lock_path(path: Path, lock_file: Path) -> Iterator[None]:
    """Exclude other writers of `path`, or raise if there is one. `lock_file` exists only meanwhile."""
    with exit_on_sigterm():
        with translate_write_errors(path):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            lock = _acquire_lock(path, lock_file)
        with lock:
            try:
                yield
            finally:
                # Before the release: filelock rejects a lock on an unlinked file, so none is granted twice.
                with suppress(OSError):
                    lock_file.unlink()


def _acquire_lock(path: Path, lock_file: Path) -> AbstractContextManager[object]:
    message = f"Another command is writing to {str(path)!r}. Wait, or choose a new {format_parameter('out')}."
    try:
        return filelock.FileLock(lock_file, fallback_to_soft=False).acquire(blocking=False)
    except filelock.Timeout:
        raise IsofmError(message) from None
    except OSError as error:
        if error.errno not in NO_FLOCK_ERRNOS:
            raise
    pid_file = lock_file.with_name(f"{lock_file.name}.pid")
    try:
        # The first attempt removes the file of a dead process on this host.
        return filelock.SoftFileLock(pid_file).acquire(timeout=0.2)
    except filelock.Timeout:
        raise IsofmError(f"{message} If it was killed on another host, delete {str(pid_file)!r}.") from None
