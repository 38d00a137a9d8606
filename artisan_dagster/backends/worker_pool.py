"""The pool of warm worker processes.

Each worker is a single-process loky executor, because one dead worker breaks a shared executor.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import Pipe
from typing import Any

from loky import ProcessPoolExecutor

from artisan_dagster.backends.loky_internals import has_exited_process
from artisan_dagster.backends.multiprocessing_internals import register_exit_handler
from artisan_dagster.worker import pool_process
from artisan_dagster.worker.task import Task, get_file_state

_IDLE_SECONDS = 300
_CLOCK_TICK_NS = 10_000_000  # File times lag the system clock by up to this much.
# If psutil is installed, loky replaces a worker that grows by 300 MB, as one that loads a model does.
_NO_RECYCLING = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}


def _read_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


class Worker:
    """One process, started by the first `submit`, and again by the first one after `kill`."""

    def __init__(self, **options: Any) -> None:
        """`options` are passed to the loky executor."""
        self._options = {"timeout": _IDLE_SECONDS, "env": _NO_RECYCLING, **options}
        self._executor: ProcessPoolExecutor | None = None
        self.environment = _read_environment()
        self.used = False
        self.startup_future: Future[Any] | None = None
        """Completes when a prestarted process is ready."""
        self.devices: str | None = None
        """Its assigned GPUs. CUDA reads them once, so a different set needs a new process."""
        self._first_used_ns = 0
        self._directories: set[str] = set()
        self._file_states: dict[str, tuple[int, ...]] = {}

    def record_task(self, task: Task) -> None:
        """Remember the files that the process may load and keep for `task`."""
        if not self.used:
            self._first_used_ns = time.time_ns() - _CLOCK_TICK_NS
            self._directories, self._file_states = set(), {}
        self.used = True
        self._directories.add(task.cwd)
        self._file_states |= task.watched_files

    def may_hold_stale_files(self, task: Task) -> bool:
        """Return whether an earlier task may have cached content that a file no longer has."""
        if any(get_file_state(path) != state for path, state in self._file_states.items()):
            return True
        if task.watched_files and self._directories != {task.cwd}:
            return True  # A relative path that was cached may now name another file.
        new_paths = task.watched_files.keys() - self._file_states.keys()
        return any(task.watched_files[path][-1] > self._first_used_ns for path in new_paths)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self._executor is None:
            self._pipe = Pipe(duplex=False)
            self.environment = _read_environment()
            self._executor = ProcessPoolExecutor(
                1,
                initializer=pool_process.initialize_worker,
                initargs=(self._pipe[0],),
                **self._options,
            )
        return self._executor.submit(function, *arguments)  # type: ignore[no-any-return]

    def kill_orphans(self) -> None:
        """If the process has died, kill its forks, whose open pipe hides the death from loky."""
        if self._executor is not None and has_exited_process(self._executor):
            self._pipe[1].close()

    def shut_down(self) -> None:
        """Stop the process gracefully."""
        if self._executor is not None:
            self._executor.shutdown()

    def kill(self) -> None:
        """Kill the process and every subprocess that it started."""
        if self._executor is not None:
            self._pipe[1].close()
            self._executor.shutdown(kill_workers=True)
            self._pipe[0].close()
        self._executor, self.used, self.startup_future = None, False, None


class WorkerPool:
    """Idle workers, reused by later steps until their idle timeout or the exit of this process."""

    def __init__(self) -> None:
        self.unimportable_code_digests: set[str] = set()
        """The code that workers cannot reproduce by import, so its modules are sent by value."""
        self._idle: list[Worker] = []
        self._lock = threading.Lock()
        self._exit_handler_pid: int | None = None
        os.register_at_fork(after_in_child=self._idle.clear)

    def acquire_worker(self) -> Worker:
        with self._lock:
            worker = self._idle.pop() if self._idle else self._create_worker()
        if worker.environment != _read_environment():  # Libraries read many variables only once.
            worker.kill()
        return worker

    def release_worker(self, worker: Worker) -> None:
        with self._lock:
            self._idle.append(worker)

    def prestart_workers(self, count: int) -> None:
        """Start workers in the background until `count` are idle."""
        with self._lock:
            while len(self._idle) < count:
                self._idle.insert(0, worker := self._create_worker())
                worker.startup_future = worker.submit(os.getpid)

    def _create_worker(self) -> Worker:
        # A multiprocessing child, such as a Dagster step, would wait at exit for idle workers.
        if self._exit_handler_pid != os.getpid():
            self._exit_handler_pid = os.getpid()
            register_exit_handler(self._shut_down_workers)
        return Worker()

    def _shut_down_workers(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().shut_down()


POOL = WorkerPool()
"""The pool that all pipelines in this process share. It is empty in a forked child."""
