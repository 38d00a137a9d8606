"""A Slurm task: `python -m artisan_dagster.backends.slurm.array_task DIRECTORY NUMBER`.

The units run in a child process. A unit that crashes it or times out fails, and a new child runs
the remaining units, so they need no resubmission.
"""

import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice, takewhile
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import msgpack

from artisan_dagster.backends.slurm import node_validation
from artisan_dagster.backends.slurm.array_protocol import (
    JOB_STEP_VARIABLE,
    ArrayJobSpec,
    TaskFiles,
    write_atomically,
)
from artisan_dagster.backends.worker_errors import format_death_error, format_timeout_error
from artisan_dagster.core.errors import ArtisanError
from artisan_dagster.store.job_directories import ORDER_FILE
from artisan_dagster.worker import pool_process
from artisan_dagster.worker.log_capture import read_log_tail, truncate_log
from artisan_dagster.worker.result_log import append_result, iter_results
from artisan_dagster.worker.runner import describe_error
from artisan_dagster.worker.task import LoadError, Unit, decode_units

_POLL_SECONDS = 0.1


def read_unit_blocks(files: TaskFiles, start: int = 0) -> Iterator[list[Unit]]:
    """Yield a task's units from position `start`, in blocks that fit in memory."""
    for path in takewhile(Path.exists, map(files.get_units_path, count())):
        units = decode_units(path.read_bytes())
        if start < len(units):
            yield units[start:]
        start = max(start - len(units), 0)


class _Supervisor:
    """Runs a task's units in a child process, and restarts it after a crash or a timeout."""

    def __init__(self, files: TaskFiles, spec: ArrayJobSpec, sandbox_root: Path) -> None:
        self.files, self.spec, self.sandbox_root = files, spec, sandbox_root
        self.result_count = self.offset = 0
        self.by_value = False
        self.unbatched_until = math.inf if spec.alone else 0
        self.ids = ("", "")

    def run(self) -> None:
        while True:
            self._count_results()
            parent_pipe, child_pipe = multiprocessing.Pipe()
            liveness_reader, liveness_writer = multiprocessing.Pipe(duplex=False)
            arguments = (child_pipe, liveness_reader, liveness_writer)
            child = multiprocessing.get_context("fork").Process(
                target=self._run_child, args=arguments
            )
            child.start()
            # Closing them kills the child and its subprocesses.
            with parent_pipe, liveness_reader, liveness_writer:
                child_pipe.close()
                loaded, status, detail = self._monitor_child(parent_pipe, child)
            child.join()
            if status == "finished":
                return
            if status == "died" and child.exitcode == -signal.SIGKILL:
                self.files.killed_marker.touch()
                sys.exit(128 + signal.SIGKILL)
            if status == "died" and child.exitcode == -signal.SIGTERM:
                time.sleep(1)  # If Slurm sent it, this process is next, and the unit must not fail.
            if status == "died":
                code = child.exitcode or 0
                cause = f"{signal.Signals(-code).name}({code})" if code < 0 else f"EXIT({code})"
                detail = format_death_error(cause)
            if loaded and status != "error":
                self._fail_running_unit(detail)
            elif not loaded and not self.by_value:
                self.by_value = True
            else:
                raise LoadError(detail)

    def _monitor_child(
        self, pipe: Connection, child: multiprocessing.process.BaseProcess
    ) -> tuple[bool, str, str]:
        """Wait for `child`. Return whether it loaded the operation, its status and its error."""
        timeout, loaded = self.spec.timeout_seconds, False
        size, last_progress_at = 0, time.monotonic()
        while True:
            alive = child.is_alive()
            truncate_log(self.files.unit_log)
            if pipe.poll(_POLL_SECONDS if alive else 0):
                try:
                    status, detail = pipe.recv()
                except EOFError:
                    child.join()
                    return loaded, "died", ""
                if status != "loaded":
                    return loaded, status, detail
                loaded, self.ids, last_progress_at = True, detail, time.monotonic()
            elif not alive:
                return loaded, "died", ""
            elif loaded and timeout:
                if (current_size := self.files.result_log.stat().st_size) != size:
                    size, last_progress_at = current_size, time.monotonic()
                elif time.monotonic() - last_progress_at > timeout:
                    return True, "timeout", format_timeout_error(timeout)

    def _run_child(
        self, pipe: Connection, liveness_reader: Connection, liveness_writer: Connection
    ) -> None:
        liveness_writer.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        pool_process.initialize_worker(liveness_reader)
        try:
            runner = node_validation.load_runner(
                self.spec, self.by_value, self.files, self.sandbox_root
            )
            if not (runner.has_matching_code or self.by_value):
                raise LoadError("The modules that it imports differ from the coordinator's.")
            write_atomically(self.files.started_marker, _get_job_step_id().encode())
            pipe.send(("loaded", (runner.task.spec_digest, runner.task.stages[0].step_id)))
            position = self.result_count
            for units in read_unit_blocks(self.files, self.result_count):
                for unit in units:
                    unit.run_alone, position = position < self.unbatched_until, position + 1
                runner.run_chunk(units, self.files.result_log, math.inf, False)
            pipe.send(("finished", ""))
        except Exception as error:
            pipe.send(("error", describe_error(error)[0]))
        os._exit(0)  # Do not wait for threads that the operation left running.

    def _count_results(self) -> None:
        """Count new results in the result log, and truncate a partially written last record."""
        self.files.result_log.touch()
        for _, end in iter_results(self.files.result_log, self.offset):
            self.result_count, self.offset = self.result_count + 1, end
        os.truncate(self.files.result_log, self.offset)

    def _fail_running_unit(self, error: str) -> None:
        """Fail the running unit. If it was in a batch, rerun that batch one unit at a time."""
        self._count_results()
        if self.spec.call_size > 1 and self.result_count >= self.unbatched_until:
            self.unbatched_until = self.result_count + self.spec.call_size
            return
        for units in islice(read_unit_blocks(self.files, self.result_count), 1):
            with open(self.files.result_log, "ab") as result_log:
                append_result(
                    result_log,
                    units[0].create_failed_result(
                        *self.ids, error, read_log_tail(self.files.unit_log)
                    ),
                )


def _get_job_step_id() -> str:
    return (
        "{SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(os.environ)
        if JOB_STEP_VARIABLE in os.environ
        else ""
    )


def main(directory: str, number: str) -> None:
    files = TaskFiles(Path(directory), int(number))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        spec = msgpack.decode((files.directory / ORDER_FILE).read_bytes(), type=ArrayJobSpec)
        if spec.working_root:
            os.makedirs(spec.working_root, exist_ok=True)
        with TemporaryDirectory(
            prefix="artisan-", dir=spec.working_root, ignore_cleanup_errors=True
        ) as sandbox_root:
            _Supervisor(files, spec, Path(sandbox_root)).run()
    except (ArtisanError, OSError) as error:
        message = f"The node {os.uname().nodename} cannot run this step. {describe_error(error)[0]}"
        with suppress(OSError):
            write_atomically(files.error, message.encode())
        sys.exit(message)


if __name__ == "__main__":
    main(*sys.argv[1:])
