"""Signals a process group when its parent process exits."""

import fcntl
import os


def signal_on_close(pipe_fd: int, process_group: int, signal_number: int) -> None:
    """Have the kernel signal a process group when the other end of the pipe closes.

    Only Linux supports choosing the signal. Elsewhere it is SIGIO.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe_fd, fcntl.F_SETSIG, signal_number)
    fcntl.fcntl(pipe_fd, fcntl.F_SETOWN, -process_group)
    fcntl.fcntl(pipe_fd, fcntl.F_SETFL, fcntl.fcntl(pipe_fd, fcntl.F_GETFL) | os.O_ASYNC)
