"""The `slurm` backend: a step's chunks are the tasks of job arrays."""

import os
import re
import shlex
import time
from collections.abc import Generator, Sequence
from contextlib import suppress

from artisan_dagster.backends.job import Job, ResultBatch
from artisan_dagster.backends.slurm.arrays import UNKNOWN, Array
from artisan_dagster.backends.slurm.coordinator import Coordinator
from artisan_dagster.backends.slurm.launcher import Launcher, SlurmError
from artisan_dagster.backends.slurm.shell import Shell, open_shell
from artisan_dagster.operations.slurm_notation import parse_time_limit
from artisan_dagster.store import job_directories

_TERMINAL_STATES = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_TERMINAL_STATES |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
_MIN_POLL_SECONDS = 1.0
_OUTAGE_TIMEOUT_SECONDS = 1800
_NORMAL_PENDING_REASONS = {
    "None",
    "Priority",
    "Resources",
    "Dependency",
    "JobArrayTaskLimit",
    "BeginTime",
}


def run(job: Job) -> Generator[ResultBatch]:
    """Run `job` as job arrays. They outlive a killed coordinator, so a rerun can reattach."""
    with open_shell(job.slurm and job.slurm.resource) as shell:
        yield from Coordinator(_SbatchLauncher(job, shell)).run()


class _SbatchLauncher(Launcher):
    def __init__(self, job: Job, shell: Shell) -> None:
        super().__init__(job)
        self.shell, self.root = shell, job.workspace.path.parent / job_directories.ARRAYS_DIRECTORY
        self._submitted_at = self._polled_at = self._last_response_at = time.monotonic()
        self._warnings: set[str] = set()
        # Without --all, sinfo omits hidden partitions, which still accept jobs.
        output = shell("scontrol show config && sinfo --all -h --format='partition|%P|%C|%l'")
        settings = dict(re.findall(r"^(\w+) += (.*?)\s*$", output, re.MULTILINE))
        self.cluster = settings.get("ClusterName", "")
        self.max_array_size = int(settings.get("MaxArraySize", 1001))
        if limit := re.search(r"max_array_tasks=(\d+)", settings.get("SchedulerParameters", "")):
            self.max_array_size = min(self.max_array_size, int(limit[1]))
        self._has_accounting = "slurmdbd" in settings.get("AccountingStorageType", "")
        partitions = self.options.get("partition") or os.environ.get("SBATCH_PARTITION")
        rows = re.findall(r"^partition\|(.+?)(\*?)\|.*/(\d+)\|(\S+)", output, re.MULTILINE)
        for name, is_default, cpus, max_minutes in rows:
            if name in str(partitions).split(",") if partitions else is_default:
                self.slot_count = max(self.slot_count, int(cpus) // self.resources.cpus)
                if max_minutes[0].isdigit():
                    self.max_minutes = min(self.max_minutes, parse_time_limit(max_minutes))

    def start_array(self, array: Array, others: Sequence[Array]) -> bool:
        options, tasks = dict(self.options), f"0-{len(array.chunks) - 1}"
        if max_workers := self.job.execution.max_workers:
            tasks += f"%{max_workers}"
            # Slurm throttles each array separately, so the step's arrays run in sequence.
            busy = [other for other in others if any(not chunk.state for chunk in other.chunks)]
            if busy:
                dependencies = [
                    options.get("dependency"),
                    f"afterany:{max(int(a.job_id) for a in busy)}",
                ]
                options["dependency"] = ",".join(map(str, filter(None, dependencies)))
        preamble = []
        if self.config.resource:  # The nodes must find the tools that the cache keys hashed.
            preamble.append(f'export PATH={shlex.quote(os.environ.get("PATH", ""))}:"$PATH"')
        command = ["sbatch", "--parsable", "--no-requeue", f"--array={tasks}"]
        command += [f"--job-name={self.job.name}", f"--chdir={array.path}"]
        command.append(f"--output={str(array.path).replace('%', '%%')}/%a.log")
        command += array.manifest.request.build_arguments(self.resources, options)
        command.append(str(self.write_script(array, *preamble)))
        spec_path = shlex.quote(str(array.path / job_directories.ORDER_FILE))
        id_file = shlex.quote(str(array.id_file))
        mount_error = shlex.quote(
            f"{self.root.parent} is missing on the login node. Put the store on a shared mount, "
            "at one path."
        )
        # Slurm's controller keeps each job's environment in a file.
        unset_secrets = shlex.join(["unset", "-v", *self.job.secret_variables])
        try:
            # The shell writes the job id, so it is recorded even if this process dies now.
            output = self.shell(
                f"test -e {spec_path} || {{ echo {mount_error} >&2; exit 1; }}; {unset_secrets}; "
                f"{shlex.join(command)} > {id_file} && tail -n 1 {id_file}"
            )
        except SlurmError as error:
            if others and re.search("MaxSubmit|temporarily unable|Job dependency", str(error)):
                return False
            raise SlurmError(f"Nothing was submitted. {error}") from None
        array.job_id = output.split()[-1].partition(";")[0]
        self._submitted_at = self._polled_at = time.monotonic()
        return True

    def poll_arrays(self, arrays: Sequence[Array]) -> bool:
        now = time.monotonic()
        interval = max((now - self._submitted_at) / 4, _MIN_POLL_SECONDS)
        if now - self._polled_at < min(interval, self.config.max_poll_seconds):
            return False
        self._polled_at = now
        active = [a for a in arrays if any(chunk.state is None for chunk in a.chunks)]
        try:
            states = self._fetch_states(active) if active else {}
        except SlurmError as error:
            if now - self._last_response_at > _OUTAGE_TIMEOUT_SECONDS:
                raise
            self._warn_once(f"Slurm is not responding, but results are still collected. {error}")
            return False
        self._last_response_at = now
        for array in active:
            for chunk in array.chunks:
                state = states.get(f"{array.job_id}_{chunk.files.number}", UNKNOWN)
                if state in _TERMINAL_STATES or state == UNKNOWN:
                    chunk.mark_ended(state)
        return True

    def _fetch_states(self, arrays: Sequence[Array]) -> dict[str, str]:
        """Return each task's state from squeue, or from sacct if squeue no longer lists it."""
        states = self._fetch_queue_states(arrays)
        purged = [
            array
            for array in arrays
            for chunk in array.chunks
            if chunk.state is None and f"{array.job_id}_{chunk.files.number}" not in states
        ]
        if purged and self._has_accounting:
            with suppress(SlurmError):  # `diagnose_task` can use the logs instead.
                columns = "--format=JobID,State,Reason,WorkDir"
                output = self.shell(f"sacct -n -P -X {columns} --jobs={_join_job_ids(purged)}")
                ended = {
                    task: s
                    for task, s, _ in _parse_task_rows(output, purged)
                    if s in _TERMINAL_STATES
                }
                states = ended | states
        return states

    def _fetch_queue_states(self, arrays: Sequence[Array]) -> dict[str, str]:
        try:
            output = self.shell(
                f"squeue -h -r -t all -o '%i|%T|%r|%Z' --jobs={_join_job_ids(arrays)}"
            )
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            return {}
        rows = _parse_task_rows(output, arrays)
        for task, state, reason in rows:
            if state == "PENDING" and reason not in _NORMAL_PENDING_REASONS:
                self._warn_once(f"Slurm job {task.partition('_')[0]} is waiting: {reason}")
        return {task: state for task, state, _ in rows}

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self.job.log_message(text, warn=True)

    def cancel_arrays(self, arrays: Sequence[Array]) -> None:
        ids = {array.job_id or array.read_job_id() for array in arrays if not array.reattached} - {
            ""
        }
        if reattached := [array for array in arrays if array.reattached]:
            ids |= {task.partition("_")[0] for task in self._fetch_queue_states(reattached)}
        if ids:
            self.shell(f"scancel --quiet {' '.join(sorted(ids))}")

    def cancel_pending_tasks(self, array: Array) -> bool:
        pending = "PENDING" in self._fetch_queue_states([array]).values()
        if pending:
            self.shell(f"scancel --quiet --state=PENDING {array.job_id}")
        return pending


def _join_job_ids(arrays: Sequence[Array]) -> str:
    return ",".join(dict.fromkeys(array.job_id for array in arrays))


def _parse_task_rows(output: str, arrays: Sequence[Array]) -> list[tuple[str, str, str]]:
    """Return each task's id, state and reason. Slurm reuses ids, so match the directory too."""
    directories = {array.path.name for array in arrays}
    rows = re.findall(
        r"^(\d+_\d+)\|(\w+)[^|]*\|([^|]*)\|(?s:.*?)([^/\s]+)\s*$", output, re.MULTILINE
    )
    return [
        (task, state, reason) for task, state, reason, directory in rows if directory in directories
    ]
