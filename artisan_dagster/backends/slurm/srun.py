"""The `slurm_intra` backend: a step's chunks are job steps of the current allocation."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Generator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from artisan_dagster.backends.job import Job, ResultBatch
from artisan_dagster.backends.slurm.array_protocol import JOB_STEP_VARIABLE
from artisan_dagster.backends.slurm.arrays import Array, Chunk
from artisan_dagster.backends.slurm.coordinator import Coordinator
from artisan_dagster.backends.slurm.launcher import Launcher
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.parent_death_signal import signal_on_close

_EXIT_TIMEOUT_SECONDS = 5
_ALLOCATION_OPTIONS = ("partition", "account", "qos", "reservation")


def run(job: Job) -> Generator[ResultBatch]:
    """Run `job` with srun, with no wait in the queue. Its tasks end when this process does."""
    launcher = _SrunLauncher(job)
    try:
        yield from Coordinator(launcher).run()
    finally:
        launcher.close()


class _SrunLauncher(Launcher):
    def __init__(self, job: Job) -> None:
        if "SLURM_JOB_ID" not in os.environ or not shutil.which("srun"):
            raise InputError(
                "slurm_intra needs srun and an allocation. Start this with sbatch or salloc, or use "
                "backend='slurm'."
            )
        super().__init__(job)
        self.root = job.workspace.path / "slurm"
        self.options = {k: v for k, v in self.options.items() if k not in _ALLOCATION_OPTIONS}
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "1"))
        nodes = [int(cpus) for cpus, count in groups for _ in range(int(count or 1))]
        if self.resources.cpus > max(nodes):
            raise InputError(
                f"resources.cpus is {self.resources.cpus}, but the allocation has {max(nodes)} CPUs "
                "on a node."
            )
        self.slot_count = sum(cpus // self.resources.cpus for cpus in nodes)
        per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
        self._memory_mb = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu * max(nodes)
        self._pending: list[Chunk] = []
        self._running: dict[Chunk, tuple[subprocess.Popen[bytes], tuple[int, int]]] = {}

    def start_array(self, array: Array, others: Sequence[Array]) -> bool:
        array.job_id = os.environ["SLURM_JOB_ID"]
        self.write_script(array)
        self._pending += array.chunks
        return self.poll_arrays(())

    def poll_arrays(self, arrays: Sequence[Array]) -> bool:
        for chunk, (process, _) in list(self._running.items()):
            if process.poll() is not None:
                self._release_task(chunk)
                chunk.mark_ended("FAILED" if process.returncode else "COMPLETED")
        limit = min(self.job.execution.max_workers or self.slot_count, self.slot_count)
        while self._pending and len(self._running) < limit:
            self._launch_task(self._pending.pop(0))
        return True

    def _launch_task(self, chunk: Chunk) -> None:
        array, request = chunk.array, chunk.array.manifest.request
        if 0 < self._memory_mb < request.memory_mb:  # Slurm would reject the job step.
            request = replace(request, memory_mb=self._memory_mb)
        command = ["srun", "--exact", "--export=ALL", f"--job-name={self.job.name}"]
        command += [f"--chdir={array.path}", *request.build_arguments(self.resources, self.options)]
        command += ["bash", str(array.path / "task.sh"), str(chunk.files.number)]
        # These describe the enclosing job step, and would conflict with the new one's options.
        inherited = ("SLURM_CPU_BIND", "SLURM_MEM_PER_", "SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(inherited)}
        liveness_pipe = os.pipe()
        with open(chunk.files.log, "ab") as log:
            process = subprocess.Popen(
                command,
                env=variables | {JOB_STEP_VARIABLE: "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=liveness_pipe[:1],
            )
        self._running[chunk] = process, liveness_pipe
        signal_on_close(liveness_pipe[0], process.pid, signal.SIGTERM)

    def _release_task(self, chunk: Chunk) -> None:
        for descriptor in self._running.pop(chunk)[1]:
            os.close(descriptor)

    def cancel_arrays(self, arrays: Sequence[Array]) -> None:
        self._pending = [chunk for chunk in self._pending if chunk.array not in arrays]
        for chunk, (process, _) in self._running.items():
            if chunk.array in arrays:
                process.terminate()

    def close(self) -> None:
        """Wait for the remaining tasks to exit, so that their CPUs are free for the next step."""
        for chunk, (process, _) in list(self._running.items()):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_SECONDS)
            process.terminate()
            self._release_task(chunk)
