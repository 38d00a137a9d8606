"""The messages that a worker receives: one task for each step, and then chunks of units."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct, msgpack

from artisan_dagster.core import identity
from artisan_dagster.core.errors import ArtisanError, format_names
from artisan_dagster.core.records import Failure, Persistence, Record, UnitResult
from artisan_dagster.fingerprint.code_hashing import (
    Fingerprint,
    fingerprint_operation,
    fingerprint_value,
)
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.params import get_param_values
from artisan_dagster.worker.process_settings import apply_limits, read_limits


class LoadError(ArtisanError):
    """The worker cannot load an operation."""


def compute_code_digest(operation: OperationDefinition, code_version: str | None = None) -> str:
    """Hash the code of an operation and its params, to compare the coordinator's with a worker's."""
    param_digests = fingerprint_value(get_param_values(operation), "params").parts.values()
    return identity.compute_digest(
        "proof", code_version or fingerprint_operation(operation).digest, sorted(param_digests)
    )


def inspect_operation(
    operation: OperationDefinition, on_visit: Callable[[Any], bool] | None = None
) -> Fingerprint:
    """Find the state that an operation's code and params reach, even if it has a `version`."""
    values = [*operation.code_parts(), get_param_values(operation), operation.__pydantic_private__]
    return fingerprint_value(values, operation.name, on_visit=on_visit)


class Unit(Struct, array_like=True, gc=False):
    """The inputs of one call. `associated` maps an input's id to its children."""

    index: int
    key: str
    inputs: dict[str, list[Record]]
    associated: dict[str, list[Record]] = {}
    referenced: list[Record] = []
    run_alone: bool = False
    """Whether to exclude it from shared calls, because it was in one that crashed a worker."""
    attempt: int = 0
    """How many times it has failed in this step."""

    def count_inline_bytes(self) -> int:
        size = 0
        for records in (*self.inputs.values(), *self.associated.values(), self.referenced):
            for record in records:
                size += len(record.content or b"")
        return size

    def create_failure(
        self, step_id: str, error: str, traceback: str = "", log: str = ""
    ) -> Failure:
        records = [record for records in self.inputs.values() for record in records]
        names = [record.name for record in records]
        item = ", ".join(names) if len(names) <= 5 else format_names(names).replace("'", "")
        ids = tuple(record.artifact_id for record in records)
        return Failure(item or "(no inputs)", error, traceback, log, ids, step_id)

    def create_failed_result(
        self, spec_digest: str, step_id: str, error: str, log: str
    ) -> UnitResult:
        """Build the result of a unit whose worker died or whose outputs are invalid."""
        failure = self.create_failure(step_id, error, log=log)
        return UnitResult(self.index, self.key, spec_digest, step_id, [], [], [failure])


encode_units = msgpack.Encoder().encode
decode_units = msgpack.Decoder(list[Unit]).decode


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One operation of a task. Each after the first consumes the items of the port `source`."""

    step_id: str
    step_name: str
    step_number: int
    code_digest: str
    seed: str
    """Distinguishes its units' random streams from another operation's on the same inputs."""
    settings: bytes
    """The caller's process-wide settings, pickled."""
    ports: Mapping[str, str]
    persistence: Mapping[str, Persistence]
    source: str | None = None
    role: str = ""


def get_file_state(path: str) -> tuple[int, ...]:
    """Return the `stat` fields that detect an edit. The ctime does even if the mtime is reset."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True, kw_only=True)
class Task:
    """A step, or a fused run of steps, with everything that a worker needs to run its units."""

    spec_digest: str
    stages: tuple[Stage, ...]
    code: bytes
    cacheable: bool
    streams: Mapping[str, str] | None
    """For an aggregate, the stream of each input role."""
    watched_files: Mapping[str, tuple[int, ...]]
    """The state of each file in the cache key. A unit that ends after one changes is not cached."""
    tools: frozenset[str] = frozenset()
    """The watched files that belong to a tool. A unit that ends after one changes fails."""
    random_states: Mapping[str, str]
    """The state digest of each of the caller's process-wide random generators, by module."""
    limits: Mapping[str, int] = field(default_factory=read_limits)
    staging: Path
    files_root: Path
    working_root: Path
    preserve_working: bool
    cwd: str = field(default_factory=os.getcwd)
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    sys_path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))

    def find_modified_tool(self) -> str | None:
        """Return a changed tool file, if any. The ctime is ignored, as a new hard link changes it."""
        for path, expected_state in self.watched_files.items():
            if path in self.tools and get_file_state(path)[:-1] != expected_state[:-1]:
                return path
        return None

    def configure_process(self) -> None:
        """Apply the caller's working directory, environment, limits and import path."""
        apply_limits(self.limits)
        os.chdir(self.cwd)
        os.environ.clear()
        os.environ.update(self.environ)
        sys.path[:] = self.sys_path
