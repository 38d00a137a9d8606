"""Calls a function that may hang or crash in a worker process that can be killed."""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from artisan_dagster.backends.local import describe_worker_death
from artisan_dagster.backends.worker_pool import Worker
from artisan_dagster.core.operator_error import OperatorError

POLL_SECONDS = 0.05


class Deadline:
    """A timeout of `seconds` from now, with a callback that reports cancellation."""

    def __init__(self, seconds: float, cancelled: Callable[[], bool] = bool) -> None:
        self.seconds, self._cancelled = seconds, cancelled
        self._expires_at = time.monotonic() + seconds

    def raise_if_expired(self) -> None:
        if self._cancelled():
            raise OperatorError("preview_cancelled", "The call was cancelled.")
        if time.monotonic() > self._expires_at:
            raise OperatorError(
                "preview_timeout", f"Timeout: the call took more than {self.seconds:g} s."
            )


def _call_capturing_errors(
    function: Callable[..., Any], *arguments: Any
) -> tuple[Any, bytes | None]:
    """Return `(result, None)` or `(None, error JSON)`. Unpickling an error imports its module."""
    os.dup2(2, 1)  # The caller's stdout may carry JSON or a protocol.
    try:
        return function(*arguments), None
    except OperatorError as error:
        error_fields = [str(error.code), str(error.message), error.details]
    except BaseException as error:
        error_fields = ["preview_failed", f"{type(error).__name__}: {error}", {}]
    return None, json.dumps(error_fields, ensure_ascii=False, default=str).encode(errors="replace")


def call_in_worker[T](
    worker: Worker, deadline: Deadline, function: Callable[..., T], *arguments: Any
) -> T:
    """Call `function` in `worker`. Any failure in the worker is raised as `OperatorError`."""
    try:
        future = worker.submit(_call_capturing_errors, function, *arguments)
        while not wait([future], POLL_SECONDS).done:
            deadline.raise_if_expired()
            worker.kill_orphans()
        result, error = future.result()
    except BrokenProcessPool as broken:
        worker.kill()
        raise OperatorError("preview_failed", describe_worker_death(broken)) from None
    except BaseException:
        worker.kill()
        raise
    if error:
        raise OperatorError(*json.loads(error))
    return result  # type: ignore[no-any-return]
