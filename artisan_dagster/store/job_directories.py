"""The directories of Slurm arrays in staging, which outlive a killed coordinator.

Array tasks import this module, so it must not import Polars or Delta.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from artisan_dagster.storage.locks import try_lock

ARRAYS_DIRECTORY = "slurm"
OWNER_FILE = "owner"
ORDER_FILE = "order"
JOB_FILE = "job"
"""Contains the output of sbatch. An array without this file was never submitted."""

UNFINISHED_DAYS = 30
"""How long a killed step's results are kept for a rerun of that step."""


def find_expired_arrays(root: Path) -> Iterator[Path]:
    """Yield the array directories that no run will reattach to. Each is locked while yielded.

    Those were never submitted, or are unmodified for `UNFINISHED_DAYS`. Only Slurm knows whether
    any other array still runs.
    """
    for path in root.glob("*-*-*"):
        with suppress(FileNotFoundError, PermissionError):
            is_stale = time.time() - path.stat().st_mtime > UNFINISHED_DAYS * 86_400
            # A coordinator writes `ORDER_FILE` after it acquires the lock.
            is_unsubmitted = (path / ORDER_FILE).exists() and not (path / JOB_FILE).exists()
            if (is_stale or is_unsubmitted) and (lock := try_lock(path / OWNER_FILE)):
                with lock:
                    if is_stale or not (path / JOB_FILE).exists():
                        yield path
