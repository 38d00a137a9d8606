"""Leases: locked staging directories that hold result logs and tell `gc` what is in use."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from artisan_dagster.storage.disk_errors import convert_disk_errors
from artisan_dagster.storage.locks import FileLock, try_lock
from artisan_dagster.worker import result_log

_PREFIX = "work-"

EVERYTHING = "*"
"""The key that suspends all eviction. A step adds it once it has committed unreferenced outputs."""


class Lease:
    """A staging directory that one process owns until it releases the lease or dies.

    Its lock file lists the keys in use: run ids, spec digests and stream ids. Hold the store's lock
    to create a lease, and to acquire abandoned ones.
    """

    def __init__(self, path: Path, lock: FileLock) -> None:
        self.path, self._lock = path, lock

    @classmethod
    def create(cls, root: Path, keys: Iterable[str]) -> Lease:
        path = root / f"{_PREFIX}{os.urandom(12).hex()}"
        path.mkdir(parents=True)
        lease = cls(path, FileLock(path / "owner"))
        lease.add("\n".join(keys))
        return lease

    def add(self, key: str) -> None:
        with convert_disk_errors(self.path):
            os.write(self._lock.descriptor, f"{key}\n".encode())

    def release(self) -> None:
        """Unlock the directory and keep its result logs, for a later run to recover."""
        self._lock.release()

    def create_sandbox_root(self, working_root: Path) -> Path:
        """Create a private directory in `working_root`, which `remove` also deletes."""
        directory = working_root / f"artisan-{self.path.name}"
        with convert_disk_errors(self.path):
            (self.path / "sandboxes").symlink_to(directory)
        with convert_disk_errors(working_root):
            directory.mkdir(mode=0o700, parents=True)
        return directory

    def preserve_result_log(self, log_path: Path, name: str) -> None:
        """Link `log_path` into `preserved-<name>/` for inspection. No run recovers it from there."""
        directory = self.path.with_name(f"preserved-{name}")
        directory.mkdir(exist_ok=True)
        os.link(log_path, directory / log_path.name)

    def remove(self) -> None:
        linked = (self.path / "sandboxes").resolve()
        if linked.name == f"artisan-{self.path.name}":
            shutil.rmtree(linked, ignore_errors=True)
        # Delete the result logs first: without the lock file, another process would recover them.
        with suppress(OSError):
            for path in self.path.glob(f"*{result_log.SUFFIX}"):
                path.unlink()
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()


def acquire_abandoned_leases(root: Path) -> Iterator[Lease]:
    """Acquire and yield the leases in `root` whose owners are dead."""
    for path in sorted(root.glob(f"{_PREFIX}*")):
        if lock := try_lock(path / "owner"):
            yield Lease(path, lock)


def _is_alive(directory: Path) -> bool:
    lock = try_lock(directory / "owner") if (directory / "owner").exists() else None
    if lock:
        lock.release()
    return lock is None and (directory / "owner").exists()


def list_abandoned_directories(root: Path) -> list[Path]:
    """Return the lease directories whose owners are dead, without acquiring them."""
    return [directory for directory in root.glob(f"{_PREFIX}*") if not _is_alive(directory)]


def read_live_keys(root: Path) -> set[str]:
    """Return the keys of all live leases in `root`."""
    keys: set[str] = set()
    for directory in filter(_is_alive, root.glob(f"{_PREFIX}*")):
        with suppress(FileNotFoundError):  # Its owner has just finished.
            keys.update((directory / "owner").read_text().splitlines())
    return keys - {""}
