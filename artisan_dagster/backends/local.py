"""The local backend: one thread for each worker process sends it chunks and monitors it."""

import errno
import logging
import queue
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from loky import BrokenProcessPool, cpu_count

from artisan_dagster.backends.gpu_assignment import build_device_groups
from artisan_dagster.backends.job import Job, ResultBatch
from artisan_dagster.backends.loky_internals import parse_exit_status
from artisan_dagster.backends.worker_errors import format_death_error, format_timeout_error
from artisan_dagster.backends.worker_pool import POOL
from artisan_dagster.core.errors import StepError, StoreError
from artisan_dagster.operations.environments import GPU_DEVICES_VARIABLE
from artisan_dagster.worker import pool_process
from artisan_dagster.worker.log_capture import read_log_tail, truncate_log
from artisan_dagster.worker.result_log import read_results
from artisan_dagster.worker.task import LoadError, Task, Unit, encode_units

logger = logging.getLogger(__name__)

_CHUNK_SECONDS = 0.2
_MAX_CHUNK_SIZE = 4096
_POLL_SECONDS = 0.05
_START_POLL_SECONDS = 0.005


class _StoppedError(Exception):
    """The worker was killed because the step was cancelled or has failed."""


def run(job: Job) -> Generator[ResultBatch]:
    """Run a job on the warm pool. Closing the generator kills the workers that are still busy."""
    groups: list[str | None] = [*build_device_groups(job.resources.gpus)] or [None]
    upper_bound = job.execution.max_workers or (
        len(groups) if job.resources.gpus else max(cpu_count() // job.resources.cpus, 1)
    )
    slot_count = min(upper_bound, -(-job.queue.pending_count // job.queue.call_size))
    state = _JobState(job, slot_count)
    slots = [_Slot(state, number, groups[number % len(groups)]) for number in range(slot_count)]
    if slot_count == 1 < upper_bound:
        POOL.prestart_workers(1)  # For the next step.
    running_count = 0
    try:
        for slot in slots:
            slot.start()
            running_count += 1
        while running_count:
            if job.cancelled.is_set():
                state.request_stop()
            try:
                message = state.messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                message = ([], None)
            if message is None:
                running_count -= 1
            elif isinstance(message, BaseException):
                raise message
            else:
                yield message
    finally:
        state.request_stop()
        for slot in slots:
            while slot.is_alive():
                with suppress(queue.Empty):  # A slot may be blocked on the full queue.
                    state.messages.get_nowait()
                slot.join(0.005)
            POOL.release_worker(slot.worker)


class _JobState:
    """The state that the slots of one job share."""

    def __init__(self, job: Job, slot_count: int) -> None:
        self.job, self.slot_count = job, slot_count
        self.task = job.build_task(False)
        self.code_digest = "".join(stage.code_digest for stage in self.task.stages)
        self.sandboxes = job.workspace.create_sandbox_root(self.task.working_root)
        self.messages: queue.Queue[ResultBatch | BaseException | None] = queue.Queue(
            max(2 * slot_count, 24)
        )
        self.stopping = threading.Event()
        self.warned = False

    def request_stop(self) -> None:
        self.stopping.set()
        self.job.queue.close()


class _Slot(threading.Thread):
    """Runs chunks on one worker, and restarts the worker after a crash or a timeout."""

    def __init__(self, state: _JobState, number: int, devices: str | None) -> None:
        super().__init__(daemon=True)
        self.state, self.job, self.worker = state, state.job, POOL.acquire_worker()
        self.log = state.sandboxes / f"{number}.log"
        self.loaded, self.devices = False, devices

    def run(self) -> None:
        try:
            self._run_chunks()
        except _StoppedError:
            pass
        except BaseException as error:
            self.worker.kill()
            self.state.messages.put(_convert_disk_full_error(error))
        self.state.messages.put(None)

    def _run_chunks(self) -> None:
        job, state = self.job, self.state
        size = max(int(_CHUNK_SECONDS / (job.execution.estimated_seconds or _CHUNK_SECONDS)), 1)
        if self.worker.used and (
            job.fresh_workers
            or self.worker.devices != self.devices
            or self.worker.may_hold_stale_files(state.task)
        ):
            self.worker.kill()
        self.worker.devices = self.devices
        while (
            self.worker.startup_future
            and not wait([self.worker.startup_future], _START_POLL_SECONDS).done
        ):
            if job.queue.is_finished:  # The other slots finished before this worker started.
                return
        self._ensure_task_loaded()
        # Chunks shrink towards the end, so that the workers finish together.
        while chunk := job.queue.take_chunk(
            min(size, max(job.queue.pending_count // state.slot_count, 1), _MAX_CHUNK_SIZE)
        ):
            if not self.loaded:
                self._ensure_task_loaded()
            result_log, started_at = job.create_result_log_path(), time.monotonic()
            result_log.touch()
            death = None
            try:
                death = self._run_chunk(chunk, result_log)
            except _StoppedError:
                job.queue.close()
            results = job.queue.complete_chunk(chunk, read_results(result_log), death)
            if job.fail_fast and any(result.failures for result in results):
                state.request_stop()
            state.messages.put((results, result_log))
            rate = len(results) / (time.monotonic() - started_at)
            upper_bound = 16 * size if len(results) == len(chunk) else len(results)
            size = max(min(int(rate * _CHUNK_SECONDS), upper_bound), 1)

    def _run_chunk(self, chunk: list[Unit], result_log: Path) -> tuple[str, str] | None:
        """Run `chunk`. If the worker dies or times out, return the error and the unit's log."""
        timeout = self.job.execution.timeout_seconds
        try:
            arguments = (encode_units(chunk), result_log, 3 * _CHUNK_SECONDS, self.job.fail_fast)
            future = self.worker.submit(pool_process.run_chunk, *arguments)
            written_bytes, last_progress_at = 0, time.monotonic()
            while not self._poll_future(future):
                truncate_log(self.log)
                if (size := result_log.stat().st_size) != written_bytes:
                    written_bytes, last_progress_at = size, time.monotonic()
                elif timeout and time.monotonic() - last_progress_at > timeout:
                    error = format_timeout_error(timeout)
                    break
            else:
                self.loaded = future.result()
                return None
        except BrokenProcessPool as broken:
            error = describe_worker_death(broken)
        self.worker.kill()
        self.loaded = False
        return error, read_log_tail(self.log)

    def _poll_future(self, future: Future[Any]) -> bool:
        if wait([future], _POLL_SECONDS).done:
            return True
        if self.state.stopping.is_set():
            self.worker.kill()
            raise _StoppedError
        self.worker.kill_orphans()
        return False

    def _ensure_task_loaded(self) -> None:
        """Load the task by import, then after a restart, and last with modules sent by value."""
        state = self.state
        if state.code_digest not in POOL.unimportable_code_digests:
            while True:
                was_used = self.worker.used
                with suppress(LoadError):
                    if self._load_task(state.task):
                        return
                if not was_used:
                    break
                self.worker.kill()
        try:
            has_matching_code = self._load_task(self.job.build_task(True))
        except LoadError as error:
            raise StepError(
                f"A worker cannot load the operation: {error}\n{read_log_tail(self.log)}".strip()
            ) from error
        if has_matching_code:
            POOL.unimportable_code_digests.add(state.code_digest)
        elif not state.warned:
            state.warned = True
            logger.warning(
                "Step %r: the workers' code differs from this process's, so its results are not "
                "cached. If you have edited a module, restart or reload it.",
                state.task.stages[0].step_name,
            )

    def _load_task(self, task: Task) -> bool:
        """Load `task`, and return whether the worker's code matches this process's."""
        if self.devices:
            task = replace(task, environ={**task.environ, GPU_DEVICES_VARIABLE: self.devices})
        try:
            self.worker.record_task(task)
            future = self.worker.submit(
                pool_process.load_task, task, self.state.sandboxes, self.log
            )
            while not self._poll_future(future):
                pass
            has_matching_code: bool = future.result()
        except BrokenProcessPool as broken:
            self.worker.kill()
            raise LoadError(describe_worker_death(broken)) from broken
        self.loaded = True
        return has_matching_code


def describe_worker_death(broken: BrokenProcessPool) -> str:
    return format_death_error(parse_exit_status(broken) or "no exit code")


def _convert_disk_full_error(error: BaseException) -> BaseException:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        location = f" at {error.filename}" if error.filename else ""
        return StoreError(
            f"The disk is full{location} ({error.strerror}). No committed data was changed. Free disk "
            "space for the store and for working_root, and run again."
        )
    return error
