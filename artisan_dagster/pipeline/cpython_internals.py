"""Interpreter exit hooks for which CPython has no public API."""

import threading
from collections.abc import Callable


def call_before_thread_shutdown(callback: Callable[[], None]) -> None:
    """Call `callback` when the main thread ends, while executors still accept work.

    This wraps `threading._shutdown`, which stops thread pools and loky before `atexit` callbacks
    run. `threading._register_atexit` is also too late: its callbacks run in reverse order, and loky
    may register one after ours.
    """
    shut_down_threads = threading._shutdown  # type: ignore[attr-defined]

    def shut_down() -> None:
        try:
            callback()
        finally:
            shut_down_threads()

    threading._shutdown = shut_down  # type: ignore[attr-defined]


def override_exit_status(exit_status: int) -> None:
    """Make the C library call `_exit(exit_status)` after the interpreter has been finalized.

    During shutdown, Python has already chosen its exit status and ignores SystemExit. `os._exit`
    would skip `atexit` callbacks and lose the buffers of files that the script left open.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(exit_status), None)
