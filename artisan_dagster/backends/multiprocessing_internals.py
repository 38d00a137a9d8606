"""The use of multiprocessing's undocumented finalizers."""

from collections.abc import Callable
from multiprocessing.util import Finalize


def register_exit_handler(handler: Callable[[], None]) -> None:
    """Call `handler` when this process exits, before multiprocessing joins its children."""
    Finalize(None, handler, exitpriority=100)
