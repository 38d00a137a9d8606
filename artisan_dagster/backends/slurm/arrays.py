"""An array's directory, with the units that its tasks read and the results that they write."""

import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from msgspec import Struct, msgpack

from artisan_dagster.backends.slurm.array_protocol import ArrayJobSpec, TaskFiles, write_atomically
from artisan_dagster.backends.slurm.resource_request import ResourceRequest
from artisan_dagster.core.records import UnitResult
from artisan_dagster.storage.locks import FileLock, try_lock
from artisan_dagster.store import job_directories
from artisan_dagster.worker.log_capture import read_log_tail
from artisan_dagster.worker.task import Unit, encode_units

UNKNOWN = "UNKNOWN"
"""The state of a task that neither squeue nor sacct reports."""

_LOG_TAIL_LENGTH = 4000


class Manifest(Struct):
    """The data that a later coordinator needs to reattach. `keys` is indexed by task and position."""

    request: ResourceRequest
    step_ids: list[str]
    step_numbers: list[int]
    keys: list[list[str]]
    asked: list[str] = []
    """The sbatch arguments for the step's settings, before any limit was increased."""


@dataclass(eq=False)
class Chunk:
    """One task of an array.

    `indexes` has each unit's index in this step, or None if the step does not need the unit.
    `held_results` maps positions to results whose units may be retried.
    `reported_id` is the content of `files.started_marker`, or None until that file exists.
    """

    array: Array
    files: TaskFiles
    indexes: list[int | None]
    read_count: int = 0
    offset: int = 0
    held_results: dict[int, UnitResult] = field(default_factory=dict)
    state: str | None = None
    ended_at: float = 0.0
    reported_id: str | None = None

    @property
    def job_id(self) -> str:
        return self.reported_id or f"{self.array.job_id}_{self.files.number}"

    @property
    def pending_positions(self) -> list[int]:
        """The positions of the needed units that have no result yet."""
        return [
            position
            for position in range(self.read_count, len(self.indexes))
            if self.indexes[position] is not None
        ]

    @property
    def is_complete(self) -> bool:
        return all(
            self.indexes[position] is None for position in range(self.read_count, len(self.indexes))
        )

    def mark_ended(self, state: str) -> None:
        if self.state is None:
            self.state, self.ended_at = state, time.monotonic()

    def read_log(self) -> str:
        paths = (self.files.unit_log, self.files.log)
        return "".join(read_log_tail(path)[-_LOG_TAIL_LENGTH:] for path in paths).strip()


class Array:
    """An array's private directory, locked while a coordinator monitors the array."""

    def __init__(self, path: Path, lock: FileLock, manifest: Manifest) -> None:
        self.path, self.manifest, self._lock = path, manifest, lock
        self.id_file = path / job_directories.JOB_FILE
        self.job_id = ""
        self.reattached = self.started = False
        self.withdrawn = False
        """Its pending tasks were cancelled, to resubmit their units with other settings."""
        self.chunks: list[Chunk] = []
        """The tasks that have no retry decision yet."""
        self.abandoned = False
        """A task was removed from `chunks` while it may still be running."""

    @classmethod
    def create(cls, root: Path, work_digest: str, manifest: Manifest, spec: ArrayJobSpec) -> Self:
        path = root / f"{work_digest}-{time.time_ns():020}-{os.urandom(4).hex()}"
        root.mkdir(parents=True, exist_ok=True)
        path.mkdir(mode=0o700)  # Params may hold secrets.
        array = cls(path, FileLock(path / job_directories.OWNER_FILE), manifest)
        spec_path = path / job_directories.ORDER_FILE
        spec_path.touch(mode=0o600)  # A copy of the file keeps this mode.
        spec_path.write_bytes(msgpack.encode(spec))
        return array

    def add_chunk(self, blocks: Iterator[Sequence[Unit]], workspace: Path) -> None:
        chunk = Chunk(self, TaskFiles(self.path, len(self.chunks)), [])
        keys: list[str] = []
        for number, units in enumerate(blocks):
            for unit in units:
                self._copy_staged_inputs(unit, (f"{workspace}/", f"{self.path.parent}/"))
            chunk.files.get_units_path(number).write_bytes(encode_units(units))
            chunk.indexes += [unit.index for unit in units]
            keys += [unit.key for unit in units]
        if keys:
            self.chunks.append(chunk)
            self.manifest.keys.append(keys)

    def _copy_staged_inputs(self, unit: Unit, staging_prefixes: tuple[str, ...]) -> None:
        """Copy inputs under `staging_prefixes`, which may be deleted before the task runs."""
        for records in unit.inputs.values():
            for record in records:
                if record.path and record.path.startswith(staging_prefixes):
                    copy_path = self.path / os.path.basename(record.path)
                    if not copy_path.exists():
                        shutil.copyfile(record.path, copy_path)
                    record.path = str(copy_path)

    def write_manifest(self) -> None:
        write_atomically(self.path / "manifest", msgpack.encode(self.manifest))

    def read_job_id(self) -> str:
        """Return the job id from sbatch's output, whose last line is `id` or `id;cluster`."""
        with suppress(FileNotFoundError):
            ids = re.findall(r"^(\d+)(?:;.*)?$", self.id_file.read_text(), re.MULTILINE)
            return ids[-1] if ids else ""
        return ""

    def release(self) -> None:
        self._lock.release()

    def remove(self) -> None:
        self.id_file.unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()
        shutil.rmtree(self.path, ignore_errors=True)  # NFS keeps an open file until it is closed.


def lock_orphaned_arrays(root: Path, work_digest: str) -> Iterator[Array]:
    """Lock and yield the submitted arrays of `work_digest` with no live coordinator, newest first.

    Then delete all expired arrays under `root`, because `gc` does not know `staging_root`.
    """
    for path in sorted(root.glob(f"{work_digest}-*-*"), reverse=True):
        with suppress(FileNotFoundError, PermissionError):
            if not (path / job_directories.JOB_FILE).exists() or not (
                lock := try_lock(path / job_directories.OWNER_FILE)
            ):
                continue
            array = Array(
                path, lock, msgpack.decode((path / "manifest").read_bytes(), type=Manifest)
            )
            array.job_id, array.reattached, array.started = array.read_job_id(), True, True
            if array.job_id:
                yield array
            else:
                array.release()
    for path in job_directories.find_expired_arrays(root):
        shutil.rmtree(path, ignore_errors=True)
