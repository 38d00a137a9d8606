"""Captures what a unit prints, its tools and C code included."""

import errno
import fcntl
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from artisan_dagster.core.redaction import redact_text

TAIL_BYTES = 16_384
"""How much of the end of a unit's log is stored."""

_READ_BYTES = 2 * TAIL_BYTES
"""Twice `TAIL_BYTES`, so that a secret at the boundary is not cut before it is redacted."""

MAX_LOG_BYTES = 8 << 20
"""The size past which `truncate_log` empties a running unit's log file."""


@contextmanager
def _lock_log(path: Path) -> Iterator[BinaryIO]:
    """Open and lock a log, which both the worker and its supervisor truncate."""
    with open(path, "a+b", buffering=0) as file:
        with suppress(OSError):  # Some cluster filesystems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _get_overflow_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.overflow")


def _read_tail(path: Path) -> bytes:
    tail = b""
    for part in (_get_overflow_path(path), path):
        with suppress(FileNotFoundError), open(part, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _READ_BYTES, 0))
            tail += file.read(_READ_BYTES)
    return tail[-_READ_BYTES:]


def read_log_tail(path: Path) -> str:
    """Return the redacted end of a log file, or "" if the worker never created it."""
    return redact_text(_read_tail(path).decode(errors="replace"))[-TAIL_BYTES:]


def drain_log(path: Path) -> str:
    """Return the redacted end of a log file, and truncate the file."""
    with _lock_log(path) as file:
        text = read_log_tail(path)
        file.truncate(0)
        _get_overflow_path(path).unlink(missing_ok=True)
    return text


def truncate_log(path: Path) -> None:
    """Truncate a running unit's log to its tail, if it is larger than `MAX_LOG_BYTES`.

    The worker's supervisor calls this, as a thread in the worker would wait for the GIL.
    """
    with suppress(FileNotFoundError):
        if path.stat().st_size > MAX_LOG_BYTES:
            with _lock_log(path) as file:
                _get_overflow_path(path).write_bytes(_read_tail(path))
                file.truncate(0)


def _duplicate_descriptor(descriptor: int, target: int) -> None:
    while True:
        try:
            os.dup2(descriptor, target)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:  # Another thread's `open` is allocating `target`.
                raise


class LogCapture:
    """Reads what each unit writes to the file `path`, without redirecting stdout or stderr."""

    def __init__(self, path: Path) -> None:
        self.path, self._overflow_path = path, _get_overflow_path(path)
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}

    def drain_output(self) -> str:
        """Return what was logged since the last call."""
        self._restore_streams()
        with suppress(FileNotFoundError):
            if os.stat(self.path).st_size or os.access(self._overflow_path, os.F_OK):
                return drain_log(self.path)
        return ""

    def _restore_streams(self) -> None:
        """Reopen `sys.stdout` and `sys.stderr` if a unit closed them."""
        for descriptor, name in enumerate(self._streams, 1):
            if getattr(getattr(sys, name), "closed", False):
                if self._streams[name].closed:
                    self._streams[name] = open(  # noqa: SIM115
                        descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False
                    )
                setattr(sys, name, self._streams[name])


class OutputCapture(LogCapture):
    """Also redirects this process's stdout and stderr to `path`.

    If the process dies, the file holds the output of the unit that killed it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._flush_streams()
        warnings.simplefilter("always", UserWarning, append=True)  # For each item's log.
        self._redirect_output()
        drain_log(path)

    def _redirect_output(self) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for target in (1, 2):
            _duplicate_descriptor(descriptor, target)
            os.set_inheritable(target, True)
        if descriptor > 2:
            os.close(descriptor)
        self._inode = os.fstat(1).st_ino

    def _flush_streams(self) -> None:
        for stream in (sys.stdout, sys.stderr, *self._streams.values()):
            with suppress(ValueError, OSError, AttributeError):  # A unit closed or replaced it.
                stream.flush()

    def _is_redirected(self) -> bool:
        try:
            return all(os.stat(target).st_ino == self._inode for target in (1, 2, self.path))
        except OSError:
            return False

    def drain_output(self) -> str:
        # A unit may have closed or redirected a descriptor, or moved the file.
        if not self._is_redirected():
            self._redirect_output()
        self._flush_streams()
        for name, stream in self._streams.items():
            setattr(sys, name, stream)
        return super().drain_output()
