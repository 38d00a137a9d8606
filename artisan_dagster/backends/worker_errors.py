"""The error messages for a worker that died or timed out, on any backend."""


def format_death_error(exit_status: str) -> str:
    hint = " It may have run out of memory." if "SIGKILL" in exit_status else ""
    return f"The worker died during execution: {exit_status}.{hint}"


def format_timeout_error(timeout_seconds: float) -> str:
    return f"Timed out after {timeout_seconds:g} s (execution.timeout_seconds)."
