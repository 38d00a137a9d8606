"""Runs a step's units on Slurm: submits arrays, collects results, and cancels jobs.

The result logs determine which units are finished. The scheduler's state only explains a missing
result. retry_policy.py decides what is resubmitted.
"""

import os
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from msgspec.structs import replace

from artisan_dagster.backends.job import ResultBatch
from artisan_dagster.backends.slurm.array_task import read_unit_blocks
from artisan_dagster.backends.slurm.arrays import Array, Chunk
from artisan_dagster.backends.slurm.launcher import Launcher, SlurmError
from artisan_dagster.backends.slurm.resource_request import ResourceRequest
from artisan_dagster.backends.slurm.result_reader import read_new_results
from artisan_dagster.backends.slurm.retry_policy import RetryPolicy, diagnose_task
from artisan_dagster.backends.slurm.submission import Submission
from artisan_dagster.core.errors import StepError, format_count
from artisan_dagster.core.records import MEMORY_BUDGET, UnitResult
from artisan_dagster.worker.result_log import append_result
from artisan_dagster.worker.task import Unit

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 5.0
_MAX_REPORTED_TASKS = 20


class Coordinator:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.job, self.retry_policy = launcher, launcher.job, RetryPolicy(launcher)
        self.submission = Submission(self.job, launcher)
        self.arrays, self.task = self.submission.arrays, self.submission.task
        self.report: dict[str, Any] = self.job.report.setdefault("slurm", {"jobs": []})
        self._any_task_started = self._stopping = self._warned = False

    def run(self) -> Generator[ResultBatch]:
        """Closing the generator cancels the arrays, and leaves their results in the workspace."""
        job, submission, started_at = self.job, self.submission, time.monotonic()
        try:
            reattached_indexes = submission.reattach_arrays()
            for array in self.arrays:
                self._report_array(array)
            count = job.queue.pending_count - len(reattached_indexes)
            request = ResourceRequest.from_resources(self.launcher.resources)
            size = submission.compute_chunk_size(count, request)
            submission.write_arrays(
                submission.take_unsubmitted_units(reattached_indexes), count, size, request
            )
            yield from self._start_arrays()
            while self.arrays and not self._stopping:
                interval = min(
                    max((time.monotonic() - started_at) / 50, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS
                )
                # `cancelled.wait` holds a lock that a signal handler's `set` would deadlock on.
                time.sleep(interval)
                self._stopping = job.cancelled.is_set()
                polled = self.launcher.poll_arrays(
                    [array for array in self.arrays if array.started]
                )
                yield from self._collect_results()
                if not self._stopping:
                    yield from self._apply_retry_policy()
                if polled and not self._stopping:
                    yield from self._start_arrays()
                yield [], None
        finally:
            self._shut_down()

    def _start_arrays(self) -> Iterator[ResultBatch]:
        for array in [array for array in self.arrays if array.chunks and not array.started]:
            others = [other for other in self.arrays if other.started and other.chunks]
            try:
                if self.job.cancelled.is_set() or not self.launcher.start_array(array, others):
                    return
            except SlurmError as error:
                if not self.report["jobs"]:
                    raise
                while array.chunks:  # For example, no node has the increased memory.
                    chunk = array.chunks.pop()
                    yield from self._fail_units(chunk, chunk.pending_positions, str(error), "")
            else:
                array.started = True
                self._report_array(array)

    def _report_array(self, array: Array) -> None:
        request = array.manifest.request
        units = sum(len(chunk.pending_positions) for chunk in array.chunks)
        self.report["jobs"].append(
            {
                "job_id": array.job_id,
                "tasks": len(array.chunks),
                "units": units,
                "memory_mb": request.memory_mb,
                "minutes": request.minutes,
                "reattached": array.reattached,
            }
        )
        self.job.log_message(
            f"{'reattached to' if array.reattached else 'submitted'} Slurm job {array.job_id}: "
            f"{format_count(units, 'unit')} in {format_count(len(array.chunks), 'task')}"
        )

    def _collect_results(self) -> Iterator[ResultBatch]:
        for array in [array for array in self.arrays if array.started]:
            filenames = set(os.listdir(array.path))  # Listing also refreshes the NFS cache.
            for chunk in array.chunks:
                if chunk.files.error.name in filenames and not array.reattached:
                    chunk.mark_ended("FAILED")
                if chunk.reported_id is None and chunk.files.started_marker.name in filenames:
                    chunk.reported_id = chunk.files.started_marker.read_text()
                    self._any_task_started = True
                if chunk.reported_id is not None and chunk.files.result_log.name in filenames:
                    yield from self._deliver_results(self._read_final_results(chunk))

    def _read_final_results(self, chunk: Chunk) -> Iterator[tuple[UnitResult, int]]:
        for position, result, size in read_new_results(
            chunk, self.task.stages, self.job.workspace.path
        ):
            if self.retry_policy.should_hold(chunk, result):
                chunk.held_results[position] = result
                continue
            if result.key is None and self.task.cacheable and not (result.failures or self._warned):
                self._warned = True
                self.job.log_message(
                    "the workers' code or files differ, so results are not cached", warn=True
                )
            yield result, size

    def _deliver_results(self, results: Iterable[tuple[UnitResult, int]]) -> Iterator[ResultBatch]:
        """Write `results` to result logs in the workspace, and yield them in bounded batches."""
        batch, total = [], 0
        for result, size in chain(results, [(None, MEMORY_BUDGET)]):
            batch += [result] if result else []
            total += size
            if batch and total >= MEMORY_BUDGET // 2:
                path = self.job.create_result_log_path()
                with open(path, "wb") as result_log:
                    for entry in batch:
                        append_result(result_log, entry)
                self._stopping |= self.job.fail_fast and any(entry.failures for entry in batch)
                yield batch, path
                batch, total = [], 0

    def _apply_retry_policy(self) -> Iterator[ResultBatch]:
        """Apply the retry policy to each ended task: deliver, fail or resubmit its units."""
        retries_by_request: dict[ResourceRequest, list[tuple[Chunk, list[int]]]] = defaultdict(list)
        for array in [array for array in self.arrays if array.started]:
            for chunk in list(filter(self.retry_policy.can_decide, array.chunks)):
                self._raise_if_startup_failed(chunk)
                decision = self.retry_policy.decide_retry(chunk)
                array.chunks.remove(chunk)
                array.abandoned |= chunk.state is None and chunk.read_count < len(chunk.indexes)
                log = chunk.read_log() if decision.error else ""
                if decision.error:
                    self._report_early_end(
                        chunk, decision.error, log, len(decision.retry_positions)
                    )
                yield from self._deliver_results((result, 0) for result in decision.final_results)
                yield from self._fail_units(chunk, decision.failed_positions, decision.error, log)
                if decision.retry_positions:
                    retries_by_request[decision.request].append((chunk, decision.retry_positions))
        for request, parts in retries_by_request.items():
            count = sum(len(positions) for _, positions in parts)
            size = self.submission.compute_chunk_size(count, request, 2 * len(parts))
            size = min(size, max(len(chunk.indexes) for chunk, _ in parts))
            units = (
                replace(unit, attempt=self.retry_policy.get_failure_count(unit.index))
                for part in parts
                for unit in _read_units(*part)
            )
            self.submission.write_arrays(units, count, size, request)
        if retries_by_request and not self._stopping:
            yield from self._start_arrays()
        for array in [array for array in self.arrays if not array.chunks]:
            self._clean_up_arrays([array] if array.abandoned else [], [array])

    def _raise_if_startup_failed(self, chunk: Chunk) -> None:
        """Raise StepError if `chunk` failed to start and no task has started, as none will."""
        if (
            self._any_task_started
            or chunk.state != "FAILED"
            or chunk.array.reattached
            or diagnose_task(chunk)
        ):
            return
        if chunk.files.error.exists():
            reason = chunk.files.error.read_text()
        elif chunk.files.log.exists():
            reason = f"Can the nodes run {self.launcher.python} with this package? Its log:"
        else:
            reason = f"It wrote no log. Is {self.launcher.root.parent} mounted on the nodes?"
        error, log = f"Slurm job {chunk.job_id} could not start. {reason}", chunk.read_log()
        self._report_early_end(chunk, error, log, 0)
        raise StepError(error if chunk.files.error.exists() else f"{error}\n{log}".strip())

    def _report_early_end(self, chunk: Chunk, error: str, log: str, retry_count: int) -> None:
        ended = self.report.setdefault("ended_early", [])
        if len(ended) < _MAX_REPORTED_TASKS:
            ended.append({"job_id": chunk.job_id, "state": chunk.state, "why": error, "log": log})
            suffix = f" Resubmitting {format_count(retry_count, 'unit')}." if retry_count else ""
            self.job.log_message(f"{error}{suffix}", warn=True)

    def _fail_units(
        self, chunk: Chunk, positions: list[int], error: str, log: str
    ) -> Iterator[ResultBatch]:
        ids = self.task.spec_digest, self.task.stages[0].step_id
        results = (
            unit.create_failed_result(*ids, error, log) for unit in _read_units(chunk, positions)
        )
        return self._deliver_results((result, len(log) + len(error)) for result in results)

    def _clean_up_arrays(self, running: Sequence[Array], finished: Sequence[Array]) -> None:
        """Cancel `running` and remove `finished`. Keep arrays that fail to cancel, to reattach to."""
        uncancelled: Sequence[Array] = ()
        try:
            if running:
                self.launcher.cancel_arrays(running)
        except SlurmError as error:
            uncancelled = running
            self.job.log_message(f"its jobs may still be running. {error}", warn=True)
        for array in list(finished):
            array.release() if array in uncancelled else array.remove()
            self.arrays.remove(array)

    def _shut_down(self) -> None:
        try:
            with suppress(OSError):  # Do not mask the exception that is propagating.
                for _ in self._collect_results():
                    pass
        finally:
            self._clean_up_arrays(list(self.arrays), self.arrays)


def _read_units(chunk: Chunk, positions: Sequence[int]) -> Iterator[Unit]:
    """Yield the units of `chunk` at `positions`, with their indexes in this step."""
    requested = set(positions)
    units = chain.from_iterable(read_unit_blocks(chunk.files)) if requested else ()
    for position, unit in enumerate(units):
        if position in requested:
            yield replace(unit, index=chunk.indexes[position])
