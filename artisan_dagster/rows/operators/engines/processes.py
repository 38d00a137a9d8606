"""Pools of persistent engine processes, and the client of the protocol that `host.py` serves."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.parent_death_signal import signal_on_close
from artisan_dagster.rows.operators.engines.environments import (
    Engine,
    Environment,
    find_environment,
    get_inherited_variables,
)
from artisan_dagster.storage.locks import FileLock, try_lock

if TYPE_CHECKING:
    import pyarrow as pa

MAX_PROCESSES = 4
"""The limit per engine and calling process. Further concurrent calls block."""

IDLE_TIMEOUT_SECONDS = 300.0
"""An engine's idle processes are terminated after this long without a call."""

_SPAWN_DELAY_SECONDS = 0.3
"""Spawn another process once calls have waited this long in total, about the cost of one spawn."""

_POLL_SECONDS = 0.05
_MAX_ERROR_LENGTH = 2000
_SCRATCH_PREFIX = "artisan-engine-"
_ENGINE_VARIABLES = {
    "LC_ALL": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",
    "PYTHONSAFEPATH": "1",
    # Each worker has its own engine process, so one thread per process already uses every core.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # No installs, downloads or telemetry.
    "UV_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "NEMO_TELEMETRY_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class AdapterResponse(NamedTuple):
    table: pa.Table
    """None if the action returned no table."""
    value: Any


def call_adapter(
    engine: Engine,
    action: str,
    table: pa.Table | None = None,
    arguments: Mapping[str, Any] | None = None,
    *,
    timeout: float | None = None,
    check_cancel: Callable[[], object] | None = None,
) -> AdapterResponse:
    """Call the adapter function `action` in a pooled process of `engine`. Thread-safe.

    `check_cancel` is polled while waiting. If it raises, or after `timeout` seconds, the process is
    killed, and the next call spawns another. An exception in the adapter raises `failed_code`. An
    engine that is not installed, crashes or times out raises `unavailable_code`.
    """
    start_time = time.monotonic()

    def check_interrupt() -> None:
        if check_cancel:
            check_cancel()
        if timeout is not None and time.monotonic() - start_time > timeout:
            message = f"The engine {engine.name} did not respond within {timeout:g} s."
            raise OperatorError(engine.unavailable_code, message, {"engine": engine.name})

    request = {"action": action, "arguments": dict(arguments or {}), "table": table is not None}
    line, environment, pool = (
        json.dumps(request),
        find_environment(engine),
        _registry.get_pool(engine),
    )
    while not pool.slots.acquire(timeout=_POLL_SECONDS):
        check_interrupt()
    try:
        with pool.borrow_process(environment) as process:
            response, output_table = process.send_request(line, table, check_interrupt)
    finally:
        pool.slots.release()
    if "error" in response:
        details = {"engine": engine.name, "traceback": response["traceback"]}
        raise OperatorError(engine.failed_code, response["error"][:_MAX_ERROR_LENGTH], details)
    return AdapterResponse(output_table, response["value"])


def prestart_process(engine: Engine) -> None:
    """Spawn a process for `engine` before its first call, unless one is running."""
    if not (pool := _registry.get_pool(engine)).busy_count:
        with pool.borrow_process(find_environment(engine)):
            pass


def stop_idle_processes(engine: Engine) -> None:
    """Terminate the idle processes of `engine`, to free their memory."""
    _registry.get_pool(engine).pop_idle_process(None)


class _EngineProcess:
    def __init__(self, engine: Engine, environment: Environment) -> None:
        self.engine, self.environment = engine, environment
        # Closed by `kill()`, on garbage collection or at exit, but never in a forked child.
        resources = ExitStack()
        self.kill = weakref.finalize(self, resources.close)
        scratch = _create_scratch_directory(resources)
        self._table_file = resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._log = resources.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        self._socket, child_socket = socket.socketpair()
        resources.enter_context(self._socket)
        read_fd, write_fd = os.pipe()
        self._parent_death_pipe = resources.enter_context(open(write_fd, "wb"))  # noqa: SIM115
        shared_fds = [child_socket.fileno(), self._table_file.fileno()]
        paths = [Path(__file__).with_name("host.py"), engine.directory]
        with child_socket, open(read_fd, "rb"):
            self._process = subprocess.Popen(
                [environment.python, "-s", *paths, *map(str, shared_fds)],
                cwd=scratch,
                env={
                    **get_inherited_variables(),
                    **_ENGINE_VARIABLES,
                    **dict.fromkeys(["HOME", "TMPDIR", "DATA_DESIGNER_HOME"], str(scratch)),
                    "PATH": os.defpath,
                },
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
                pass_fds=[*shared_fds, read_fd],
            )
            resources.callback(_kill_process_group, self._process)
            with suppress(ProcessLookupError):
                signal_on_close(read_fd, self._process.pid, signal.SIGKILL)
        with _registry.lock:
            _registry.started.add(self)

    def can_serve(self, environment: Environment | None) -> bool:
        return self.kill.alive and self.environment == environment and self._process.poll() is None

    def send_request(
        self, line: str, table: pa.Table | None, check_interrupt: Callable[[], None]
    ) -> tuple[dict[str, Any], pa.Table | None]:
        from artisan_dagster.rows.operators.engines.host import read_table, write_table

        if table is not None:
            write_table(self._table_file.fileno(), table)
        unsent, received = memoryview(f"{line}\n".encode()), bytearray()
        self._socket.settimeout(_POLL_SECONDS)
        while not received.endswith(b"\n"):
            check_interrupt()
            try:
                if unsent:
                    unsent = unsent[self._socket.send(unsent) :]
                elif data := self._socket.recv(1 << 20):
                    received += data
                else:
                    raise self._build_exit_error()
            except TimeoutError:
                if self._process.poll() is not None:  # Its child may hold the socket open.
                    raise self._build_exit_error() from None
            except ConnectionError:
                raise self._build_exit_error() from None
        response = json.loads(received)
        output_table = read_table(self._table_file.fileno()) if response.get("table") else None
        self._log.truncate(0)
        return response, output_table

    def detach_after_fork(self) -> None:
        """In a forked child, release the handles of the parent's process without killing it."""
        if self.kill.detach():
            _registry.detached.append(self)  # Collecting its Popen would emit a ResourceWarning.
            self._parent_death_pipe.close()
            self._socket.close()

    def _build_exit_error(self) -> OperatorError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        _kill_process_group(self._process)
        code = self._process.returncode
        status = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _MAX_ERROR_LENGTH))
        log_tail = self._log.read().decode(errors="replace")
        message = f"The engine {self.engine.name} {status}.\n{log_tail}".strip()
        return OperatorError(self.engine.unavailable_code, message, {"engine": self.engine.name})


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:  # The pid of a reaped process may have been reused.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _create_scratch_directory(resources: ExitStack) -> Path:
    """Create a private scratch directory, and delete any whose owning process was killed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*/.owner"):
        if abandoned := try_lock(lock):
            with abandoned:
                shutil.rmtree(lock.parent, ignore_errors=True)
    directory = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
    resources.enter_context(FileLock(directory / ".new"))
    resources.callback(shutil.rmtree, directory, ignore_errors=True)
    (directory / ".new").rename(directory / ".owner")
    return directory


class _ProcessPool:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.busy_count, self._spawn_delay = engine, 0, _SPAWN_DELAY_SECONDS
        self.idle: list[_EngineProcess] = []
        self.slots = threading.Semaphore(MAX_PROCESSES)
        self._idle_timer: threading.Timer | None = None
        self._process_released = threading.Condition(_registry.lock)

    @contextmanager
    def borrow_process(self, environment: Environment) -> Iterator[_EngineProcess]:
        """Lend a process, and kill it if the `with` block raises."""
        with self._process_released:
            deadline = time.monotonic() + self._spawn_delay
            self._process_released.wait_for(
                lambda: self.idle or not self.busy_count, self._spawn_delay
            )
            process = self.pop_idle_process(environment)
            self._spawn_delay = (
                max(deadline - time.monotonic(), 0) if process else _SPAWN_DELAY_SECONDS
            )
            self.busy_count += 1
        try:
            yield (process := process or _EngineProcess(self.engine, environment))
            self._release_process(process)
        except BaseException:
            if process:
                process.kill()
            raise
        finally:
            with self._process_released:
                self.busy_count -= 1
                self._process_released.notify_all()

    def _release_process(self, process: _EngineProcess) -> None:
        with _registry.lock:
            self.idle.append(process)
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self.pop_idle_process, [None])
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def pop_idle_process(self, environment: Environment | None) -> _EngineProcess | None:
        """Pop an idle process that uses `environment`, killing any others that are popped first."""
        with _registry.lock:
            while self.idle:
                if (process := self.idle.pop()).can_serve(environment):
                    return process
                process.kill()
        return None


class _ProcessRegistry:
    """The engine processes of this process, which stay warm across steps and runs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.started: weakref.WeakSet[_EngineProcess] = weakref.WeakSet()
        self.detached: list[_EngineProcess] = []
        self._pools: dict[Engine, _ProcessPool] = {}

    def get_pool(self, engine: Engine) -> _ProcessPool:
        with self.lock:
            return self._pools.setdefault(engine, _ProcessPool(engine))

    def reset_after_fork(self) -> None:
        self.lock = threading.RLock()
        for process in list(self.started):
            process.detach_after_fork()
        self._pools.clear()


_registry = _ProcessRegistry()
os.register_at_fork(after_in_child=_registry.reset_after_fork)
