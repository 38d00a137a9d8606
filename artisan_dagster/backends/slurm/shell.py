"""Runs Slurm's commands: on this machine, or over a SlurmResource's SSH connection."""

import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from artisan_dagster.backends.slurm.launcher import SlurmError
from artisan_dagster.core.errors import InputError

Shell = Callable[[str], str]
"""Runs a shell command line and returns its stdout, or raises SlurmError."""

_TIMEOUT_SECONDS = 300
# These variables would change the columns of the commands' output, or filter its rows.
_UNSET_FORMAT_VARIABLES = 'unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SINFO_@}" "${!SCANCEL_@}"; '


@contextmanager
def open_shell(resource: Any) -> Iterator[Shell]:
    if resource is None:
        if not shutil.which("sbatch"):
            raise InputError(
                "sbatch is not on PATH. Run this on a login node, or pass slurm=SlurmResource(...) "
                "to submit over SSH."
            )
        yield _run_locally
        return
    from dagster_slurm.helpers import SSHConnectionPool  # It imports Dagster.

    def run_over_ssh(line: str) -> str:
        try:
            return str(pool.run(_UNSET_FORMAT_VARIABLES + line, timeout=_TIMEOUT_SECONDS))
        except (RuntimeError, OSError, subprocess.TimeoutExpired) as error:
            stderr = str(error).rpartition("\nstderr: ")[2].strip()
            raise SlurmError(f"On {resource.ssh.host}: {stderr or error}") from None

    with ExitStack() as stack:
        try:
            pool = stack.enter_context(SSHConnectionPool(resource.ssh))
        except (RuntimeError, OSError, subprocess.TimeoutExpired) as error:
            raise SlurmError(f"Cannot connect to {resource.ssh.host}: {error}") from None
        yield run_over_ssh


def _run_locally(line: str) -> str:
    try:
        process = subprocess.run(
            ["bash", "-c", _UNSET_FORMAT_VARIABLES + line],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,  # Ctrl-C must not interrupt sbatch, or the job id is lost.
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{line.split()[0]} timed out after {_TIMEOUT_SECONDS} s.") from None
    if process.returncode:
        raise SlurmError(process.stderr.strip() or f"{line} exited with code {process.returncode}.")
    return process.stdout
