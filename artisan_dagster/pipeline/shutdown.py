"""Finishes submitted steps when a script ends without calling `finalize`."""

import os
import signal
import sys
from collections.abc import Callable

from artisan_dagster.pipeline.cpython_internals import (
    call_before_thread_shutdown,
    override_exit_status,
)
from artisan_dagster.pipeline.progress import logger
from artisan_dagster.pipeline.signals import Terminated

Finalizer = Callable[[BaseException | None], bool]
"""Takes the script's uncaught exception, if any. Returns False to make the exit status non-zero."""


class _ExitFinalizers:
    """The finalizers to call at exit. There is one instance per process; a fork starts empty."""

    def __init__(self) -> None:
        self._finalizers: dict[Finalizer, None] = {}
        self._is_installed = False
        os.register_at_fork(after_in_child=self._finalizers.clear)

    def register(self, finalizer: Finalizer) -> None:
        if not self._is_installed:
            self._is_installed = True
            call_before_thread_shutdown(self._run_finalizers)
        self._finalizers[finalizer] = None

    def unregister(self, finalizer: Finalizer) -> None:
        self._finalizers.pop(finalizer, None)

    def _run_finalizers(self) -> None:
        interactive = hasattr(
            sys, "ps1"
        )  # In a REPL, `last_exc` may be from any earlier statement.
        uncaught = None if interactive else getattr(sys, "last_exc", None)
        error, exit_status = uncaught, 0
        while self._finalizers:
            finalizer, _ = self._finalizers.popitem()
            try:
                if not finalizer(error):
                    exit_status = exit_status or 1
            except KeyboardInterrupt as interrupt:
                error, exit_status = interrupt, 128 + signal.SIGINT
            except Terminated as termination:
                error, exit_status = termination, 128 + signal.SIGTERM
            except Exception:
                logger.exception("Finalizing a pipeline at exit failed.")
                exit_status = exit_status or 1
        if exit_status and uncaught is None:
            override_exit_status(exit_status)


exit_finalizers = _ExitFinalizers()
