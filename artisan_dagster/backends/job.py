"""A backend's input, and the unit queue that all backends share."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from artisan_dagster.cache.key_spec import CacheKeySpec
from artisan_dagster.core.records import CHUNK_BYTES, UnitResult
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.settings import ExecutionConfig, ResourceConfig
from artisan_dagster.storage.leases import Lease
from artisan_dagster.worker.result_log import SUFFIX
from artisan_dagster.worker.runner import get_next_batch
from artisan_dagster.worker.task import Stage, Task, Unit

if TYPE_CHECKING:
    from artisan_dagster.backends.slurm.config import SlurmConfig

ResultBatch = tuple[list[UnitResult], Path | None]
"""Final results, and the result log to delete after their commit. An empty batch is a heartbeat."""


class UnitQueue:
    """Dispatches units in chunks, and requeues unfinished units and those with retries left."""

    def __init__(
        self,
        units: Iterator[Unit],
        count: int,
        *,
        stage: Stage,
        spec_digest: str,
        call_size: int,
        retries: int,
    ) -> None:
        self.call_size, self.pending_count = call_size, count
        self._units, self._stage, self._spec_digest, self._retries = (
            units,
            stage,
            spec_digest,
            retries,
        )
        self._requeued: deque[Unit] = deque()
        self._in_flight_count, self._closed = 0, False
        self._changed = threading.Condition()

    @property
    def is_finished(self) -> bool:
        with self._changed:
            return self._closed or not (self.pending_count or self._in_flight_count)

    def take_chunk(self, limit: int) -> list[Unit]:
        """Return the next chunk, or [] when all units are final. Blocks while any may be requeued."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or self.pending_count or not self._in_flight_count
            )
            chunk: list[Unit] = []
            size = 0
            limit = -(-limit // self.call_size) * self.call_size
            for _ in range(0 if self._closed else min(limit, self.pending_count)):
                unit = self._requeued.popleft() if self._requeued else next(self._units)
                chunk.append(unit)
                if (size := size + unit.count_inline_bytes()) >= CHUNK_BYTES:
                    break
            self.pending_count -= len(chunk)
            self._in_flight_count += len(chunk)
            return chunk

    def complete_chunk(
        self, chunk: Sequence[Unit], results: list[UnitResult], death: tuple[str, str] | None = None
    ) -> list[UnitResult]:
        """Return the final results of `chunk`, and requeue its other units.

        `death` is the error and the log of a worker that died. A worker runs units in order, so
        the first unit or batch without a result caused the death.
        """
        unfinished = list(chunk[len(results) :])
        if death and unfinished:
            suspects = get_next_batch(unfinished, self.call_size)
            for unit in suspects:
                unit.run_alone = True
            if len(suspects) == 1:
                results = [
                    *results,
                    unfinished.pop(0).create_failed_result(
                        self._spec_digest, self._stage.step_id, *death
                    ),
                ]
        final_results = []
        with self._changed:
            for unit, result in zip(chunk, results, strict=False):
                if result.failures and unit.attempt < self._retries:
                    unit.attempt += 1
                    unfinished.append(unit)
                else:
                    final_results.append(result)
            self._requeued.extendleft(reversed(unfinished))
            self.pending_count += len(unfinished)
            self._in_flight_count -= len(chunk)
            self._changed.notify_all()
        return final_results

    def close(self) -> None:
        """Stop dispatching units."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()


@dataclass(frozen=True, kw_only=True)
class Job:
    """The cache misses of one step, and the settings to run them with.

    `build_task(True)` serializes the user's modules by value, for workers that cannot import them.
    `build_task(None)` contains no code, for a backend that calls `operations` in this process.
    `fresh_workers` is set if a warm worker could hold stale code or data that cannot be detected.
    `reusable` is set if an earlier run's results are valid for these units.
    `get_unit_indexes()` maps unit keys to indexes. `report` is merged into the step's metadata.
    `secret_variables` names the environment variables that must not be written anywhere.
    """

    build_task: Callable[[bool | None], Task]
    operations: Sequence[OperationDefinition]
    queue: UnitQueue
    execution: ExecutionConfig
    resources: ResourceConfig
    workspace: Lease
    fail_fast: bool
    fresh_workers: bool
    cancelled: threading.Event
    name: str
    key_specs: Sequence[CacheKeySpec]
    reusable: bool
    get_unit_indexes: Callable[[], dict[str, int]]
    slurm: SlurmConfig | None
    secret_variables: Sequence[str]
    report: dict[str, Any]
    log: Callable[[int, str], None]

    def create_result_log_path(self) -> Path:
        """Return a unique path in the workspace, where results survive this process."""
        return self.workspace.path / f"{os.urandom(8).hex()}{SUFFIX}"

    def log_message(self, text: str, warn: bool = False) -> None:
        self.log(logging.WARNING if warn else logging.INFO, text)
