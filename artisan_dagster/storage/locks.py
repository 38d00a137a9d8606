"""File locks. The kernel releases one when its holder dies, which is how a crash is detected."""

import fcntl
import os
import weakref
from pathlib import Path
from typing import Self


class FileLock:
    """An exclusive lock on a file, against other threads as well as other processes."""

    def __init__(self, path: Path, *, wait: bool = True) -> None:
        """Acquire the lock. With `wait=False`, raise BlockingIOError if it is already held."""
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._close = weakref.finalize(self, os.close, self.descriptor)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException:
            self._close()
            raise

    def release(self) -> None:
        if self._close.alive:  # Closing does not unlock it if a forked child has the descriptor.
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def try_lock(path: Path) -> FileLock | None:
    """Acquire a lock without blocking. Return None if it is held, missing or another user's."""
    try:
        return FileLock(path, wait=False)
    except BlockingIOError, FileNotFoundError, PermissionError:
        return None
