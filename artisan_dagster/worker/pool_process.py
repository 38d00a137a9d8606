"""The entry points of a worker in the local pool."""

import faulthandler
import fcntl
import importlib
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from artisan_dagster.core.parent_death_signal import signal_on_close
from artisan_dagster.fingerprint.libraries import get_library_version
from artisan_dagster.worker.operation_loader import OperationLoader
from artisan_dagster.worker.runner import Runner
from artisan_dagster.worker.task import Task, decode_units, get_file_state


class _WorkerProcess:
    """The state that a worker keeps between the pool's calls, for the lifetime of its process."""

    def __init__(self) -> None:
        self.parent_pipe: Connection | None = None
        self.runner: Runner | None = None
        self._started_ns = time.time_ns()
        self._loader = OperationLoader()

    def load_task(self, task: Task, sandbox_root: Path, log_path: Path) -> bool:
        self.runner = None
        importlib.invalidate_caches()
        imported = list(sys.modules)
        self.runner = runner = Runner(task, sandbox_root, log_path, self._loader)
        versions = {invoker.operation.version for invoker in (runner.head, *runner.followers)}
        # A `version` replaces the fingerprint, so the digest does not detect a stale module.
        if versions != {None} and self._has_modified_module(imported):
            runner.has_matching_code = False
        return runner.has_matching_code

    def _has_modified_module(self, names: list[str]) -> bool:
        """Return whether the file of a user module in `names` changed after this process started."""
        modules = (sys.modules.get(name) for name in names if get_library_version(name) is None)
        files = filter(None, (getattr(module, "__file__", None) for module in modules))
        return any(state[-1] > self._started_ns for state in map(get_file_state, files) if state)


_PROCESS = _WorkerProcess()  # The pool pickles the functions below by name, so they share this.


def initialize_worker(parent_pipe: Connection) -> None:
    """Make this process, and every tool that it starts, exit when the coordinator does.

    Nothing is written to `parent_pipe`. When the coordinator closes it or dies, the kernel signals
    this process group, which works even while C code holds the GIL.
    """
    _PROCESS.parent_pipe = parent_pipe  # Garbage collection would close it.
    os.setsid()  # Only the coordinator then receives Ctrl-C.
    if not hasattr(fcntl, "F_SETSIG"):
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    signal_on_close(parent_pipe.fileno(), os.getpid(), signal.SIGKILL)
    if parent_pipe.poll():
        os._exit(1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()


def load_task(task: Task, sandbox_root: Path, log_path: Path) -> bool:
    """Load `task`, and return whether this process has the same code as the coordinator."""
    return _PROCESS.load_task(task, sandbox_root, log_path)


def run_chunk(units: bytes, result_log: Path, max_seconds: float, stop_at_failure: bool) -> bool:
    """Run encoded `units`. Return False if the pool replaced the process, so it has no task."""
    if runner := _PROCESS.runner:
        runner.run_chunk(decode_units(units), result_log, max_seconds, stop_at_failure)
    return runner is not None
