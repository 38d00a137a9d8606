"""The files that a coordinator and the tasks of a Slurm array exchange."""

from pathlib import Path

from msgspec import Struct

from artisan_dagster.operations.environments import KeyParts

JOB_STEP_VARIABLE = "ARTISAN_SLURM_STEP"
"""Set for a task that srun starts. Only the task knows its job step id, so it must report it."""


class ArrayJobSpec(Struct, kw_only=True):
    """The input that all tasks of an array share, stored in the array's `ORDER_FILE`.

    `tasks` has two pickles: with the user's modules by name, then by value. They contain no
    environment variables, which Slurm exports. `versions`, `files` and `tooling` are inputs of the
    cache keys, which each task validates on its node. `alone` disables batching.
    """

    tasks: list[bytes]
    versions: dict[str, str]
    files: dict[str, str]
    tooling: list[dict[str, KeyParts]]
    working_root: str | None
    timeout_seconds: float | None
    call_size: int
    alone: bool = False


class TaskFiles:
    """The files of one task."""

    def __init__(self, directory: Path, number: int) -> None:
        self.directory, self.number = directory, number
        self.result_log = directory / f"{number}.pack"
        self.log = directory / f"{number}.log"
        """The output of Slurm and of Python's start-up."""
        self.unit_log = directory / f"{number}.out"
        """The output of the running unit."""
        self.started_marker = directory / f"{number}.began"
        """Created after the operation is loaded. Under srun it contains the job step id."""
        self.error = directory / f"{number}.error"
        """The message of a fatal error that no unit caused."""
        self.killed_marker = directory / f"{number}.killed"
        """Created if the worker received SIGKILL, which the OOM killer sends."""

    def get_units_path(self, block: int) -> Path:
        return self.directory / f"{self.number}.{block}.units"


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` by rename, so that no reader sees partial content."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    partial.rename(path)
