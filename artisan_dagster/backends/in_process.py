"""The in-process backend: units run sequentially in the calling thread, so a debugger works."""

import logging
from bdb import BdbQuit
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path
from traceback import walk_tb
from typing import Self

from artisan_dagster.backends.job import Job, ResultBatch
from artisan_dagster.core.records import Failure, UnitResult
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.worker.log_capture import LogCapture
from artisan_dagster.worker.runner import Runner
from artisan_dagster.worker.state_snapshot import SnapshotRegistry
from artisan_dagster.worker.task import Task, Unit

logger = logging.getLogger(__name__)

_CHUNK_UNITS = 256
_CHUNK_SECONDS = 0.1
_SNAPSHOTS = SnapshotRegistry()
"""One for the process, like the globals that it guards. It is empty between steps."""

captured_errors: ContextVar[list[BaseException] | None] = ContextVar("raised", default=None)
"""If set to a list, each exception that fails a unit is appended to it."""


def _is_debugger_exit(error: BaseException) -> bool:
    """Return whether the user quit pdb. After `breakpoint()` in a script, it calls `sys.exit`."""
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    by_pdb = modules[-1:] == ["pdb"]
    return isinstance(error, BdbQuit) or (isinstance(error, SystemExit) and by_pdb)


class InProcessRunner(Runner):
    """Runs `job.operations` without pickling them, and does not redirect this process's output."""

    item_errors = (Exception, SystemExit)

    def __init__(self, job: Job, task: Task, log_path: Path) -> None:
        self._job = job
        super().__init__(task, log_path.parent, log_path)

    @classmethod
    def create_runners(cls, job: Job, task: Task, count: int) -> list[Self]:
        sandbox_root = job.workspace.create_sandbox_root(task.working_root)
        return [cls(job, task, sandbox_root / f"{index}.log") for index in range(count)]

    def collect_results(
        self, units: Sequence[Unit], max_seconds: float
    ) -> tuple[list[UnitResult], Path]:
        """Run a chunk. Return its results and its result log, which only crash recovery reads."""
        result_log = self._job.create_result_log_path()
        results = self.stream_results(units, result_log, max_seconds, self._job.fail_fast)
        return list(results), result_log

    def _load_task(self, log_path: Path) -> tuple[LogCapture, Sequence[OperationDefinition]]:
        return LogCapture(log_path), self._job.operations

    def _create_failure(self, unit: Unit, step_id: str, error: BaseException) -> Failure:
        if _is_debugger_exit(error):  # It ends the step, not only the item.
            raise error
        if (errors := captured_errors.get()) is not None:
            errors.append(error)
        return super()._create_failure(unit, step_id, error)


def run(job: Job) -> Generator[ResultBatch]:
    """Run `job` in this thread. Its stdout is not captured, and a crash ends this process."""
    task = job.build_task(None)
    # A worker would be restarted before it could reuse what it loaded from a file that has changed.
    must_restore = job.fresh_workers or task.watched_files
    with _SNAPSHOTS.preserve_state(job.operations) if must_restore else nullcontext():
        yield from _run_chunks(job, task)


def _run_chunks(job: Job, task: Task) -> Generator[ResultBatch]:
    (runner,) = InProcessRunner.create_runners(job, task, 1)
    if job.execution.timeout_seconds:
        name = runner.task.stages[0].step_name
        logger.warning("Step %r: timeout_seconds has no effect in process.", name)
    while not job.cancelled.is_set() and (chunk := job.queue.take_chunk(_CHUNK_UNITS)):
        results, result_log = runner.collect_results(chunk, _CHUNK_SECONDS)
        results = job.queue.complete_chunk(chunk, results)
        yield results, result_log
        if job.fail_fast and any(result.failures for result in results):
            return
