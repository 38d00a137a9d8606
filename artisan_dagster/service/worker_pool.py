"""The worker processes that run operator code, so that none of it runs in the server process."""

import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from artisan_dagster.backends.worker_pool import Worker
from artisan_dagster.core.errors import ArtisanError
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.registry.isolated_call import POLL_SECONDS, Deadline, call_in_worker
from artisan_dagster.service.error_codes import to_operator_error

_WORKER_COUNT = 4
# By default loky replaces a worker that grows by 300 MB, which one sample of a large table can do.
_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "2e9"}


def _run_pickled_call(call: bytes) -> Any:
    function, arguments = pickle.loads(call)
    try:
        return function(*arguments)
    except ArtisanError as error:
        raise to_operator_error(error) from None


class PreviewWorkers:
    """Persistent workers. Each starts on first use, and restarts after it is killed."""

    def __init__(self) -> None:
        self._idle = [Worker(timeout=None, env=_ENVIRONMENT) for _ in range(_WORKER_COUNT)]
        self._worker_released = threading.Condition()
        self._closed = False

    @contextmanager
    def _acquire_worker(self, deadline: Deadline, reserved_count: int) -> Iterator[Worker]:
        with self._worker_released:
            deadline.raise_if_expired()
            while len(self._idle) <= reserved_count:
                self._worker_released.wait(POLL_SECONDS)
                deadline.raise_if_expired()
            worker = self._idle.pop()
        try:
            yield worker
        finally:
            with self._worker_released:
                self._idle.append(worker)
                self._worker_released.notify_all()

    def call_function[T](
        self,
        timeout_seconds: float,
        function: Callable[..., T],
        *arguments: Any,
        is_cancelled: Callable[[], bool] | None = None,
    ) -> T:
        """Call `function` in a worker. Waiting for an idle one counts towards `timeout_seconds`.

        A background call, which passes `is_cancelled`, leaves one worker idle for blocking calls.
        """
        deadline = Deadline(
            timeout_seconds, lambda: self._closed or bool(is_cancelled and is_cancelled())
        )
        call = pickle.dumps((function, arguments))
        with self._acquire_worker(deadline, reserved_count=bool(is_cancelled)) as worker:
            try:
                return call_in_worker(worker, deadline, _run_pickled_call, call)  # type: ignore[no-any-return]
            except OperatorError as error:
                if error.code != "plugin_stale":
                    raise
            worker.kill()
            return call_in_worker(worker, deadline, _run_pickled_call, call)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Cancel running calls and terminate every worker."""
        with self._worker_released:
            self._closed = True
            self._worker_released.wait_for(lambda: len(self._idle) == _WORKER_COUNT)
            for worker in self._idle:
                worker.kill()
