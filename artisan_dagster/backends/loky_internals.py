"""The uses of loky's private attributes and message formats."""

import re

from loky import BrokenProcessPool, ProcessPoolExecutor


def has_exited_process(executor: ProcessPoolExecutor) -> bool:
    """Return whether a worker of `executor` has exited, even if loky has not detected that."""
    return any(process.exitcode is not None for process in list(executor._processes.values()))


def parse_exit_status(error: BrokenProcessPool) -> str | None:
    """Return the dead worker's exit status, such as `SIGSEGV(-11)`, from the message of `error`."""
    match = re.search(r"\{(\w+\(-?\d+\))", str(error))
    return match[1] if match else None
