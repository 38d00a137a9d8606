"""The interface for starting an array's tasks, which sbatch.py and srun.py implement."""

import math
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from artisan_dagster.backends.job import Job
from artisan_dagster.backends.slurm.arrays import Array
from artisan_dagster.backends.slurm.config import SlurmConfig
from artisan_dagster.core.errors import StepError


class SlurmError(StepError):
    """A Slurm command failed."""


class Launcher(ABC):
    """Starts, polls and cancels arrays within the cluster's limits.

    `slot_count` tasks can run concurrently, an array has at most `max_array_size` tasks, and a
    task's time limit is at most `max_minutes`.
    """

    root: Path
    cluster = ""
    slot_count = 1
    max_array_size = sys.maxsize
    max_minutes = math.inf

    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.slurm or SlurmConfig()
        self.options, self.resources = self.config.resolve_request(job.resources)
        self.python = self.config.python or sys.executable

    def write_script(self, array: Array, *preamble: str) -> Path:
        """Write the task script. The task number is its argument, or else SLURM_ARRAY_TASK_ID."""
        worker = [self.python, "-m", "artisan_dagster.backends.slurm.array_task", str(array.path)]
        start = f'exec {shlex.join(worker)} "${{1:-$SLURM_ARRAY_TASK_ID}}"'
        script = array.path / "task.sh"
        lines = ["#!/bin/bash", "set -e", *preamble, *self.config.setup, start, ""]
        script.write_text("\n".join(lines))
        return script

    @abstractmethod
    def start_array(self, array: Array, others: Sequence[Array]) -> bool:
        """Start `array` and set its `job_id`. Return False to try again as `others` finish."""

    @abstractmethod
    def poll_arrays(self, arrays: Sequence[Array]) -> bool:
        """Mark the chunks whose tasks have ended. Return False if no states were fetched."""

    @abstractmethod
    def cancel_arrays(self, arrays: Sequence[Array]) -> None:
        """Cancel the pending and running tasks of `arrays`."""

    def cancel_pending_tasks(self, array: Array) -> bool:
        """Cancel the pending tasks of `array`, and return whether there were any."""
        return False
