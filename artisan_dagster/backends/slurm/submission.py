"""Splits units into tasks and arrays, and reattaches to existing arrays that contain them."""

import math
import pickle
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from msgspec import structs

from artisan_dagster.backends.job import Job
from artisan_dagster.backends.slurm.array_protocol import ArrayJobSpec, TaskFiles
from artisan_dagster.backends.slurm.arrays import Array, Chunk, Manifest, lock_orphaned_arrays
from artisan_dagster.backends.slurm.launcher import Launcher
from artisan_dagster.backends.slurm.node_validation import get_python_version
from artisan_dagster.backends.slurm.resource_request import ResourceRequest
from artisan_dagster.cache.tool_keys import TOOLING_KINDS
from artisan_dagster.core import identity
from artisan_dagster.core.errors import StepError
from artisan_dagster.core.records import MEMORY_BUDGET
from artisan_dagster.worker.task import Task, Unit

_DEFAULT_MAX_TASKS = 100
_MIN_TASK_SECONDS = 60
_BLOCK_SIZE = 2000


class Submission:
    """The arrays of one step. Steps with equal `work_digest` can reuse each other's results."""

    def __init__(self, job: Job, launcher: Launcher) -> None:
        self.job, self.launcher = job, launcher
        self.task = task = job.build_task(False)
        self.arrays: list[Array] = []
        persistence = [
            [(s.ports[role], int(level)) for role, level in s.persistence.items()]
            for s in task.stages
        ]
        self.work_digest = identity.compute_digest(
            "slurm", launcher.cluster, task.spec_digest, persistence
        )
        try:
            by_value_task = job.build_task(True)
        except StepError:  # Only a node that cannot import the modules needs this variant.
            by_value_task = task
        libraries = {
            label.removeprefix("library "): version
            for key_spec in job.key_specs
            for label, version in key_spec.code.parts.items()
            if label.startswith("library ")
        }
        resources = launcher.resources
        self._initial_arguments = sorted(
            ResourceRequest.from_resources(resources).build_arguments(resources, launcher.options)
        )
        has_custom_root = task.working_root != Path(tempfile.gettempdir())
        self._spec = ArrayJobSpec(
            tasks=[_pickle_portable_task(task), _pickle_portable_task(by_value_task)],
            versions=libraries | {"Python": get_python_version()},
            files={path: digest for r in job.key_specs for path, digest in r.file_hashes.items()},
            tooling=[
                {kind: r.parts.get(kind, {}) for kind in TOOLING_KINDS} for r in job.key_specs
            ],
            working_root=str(task.working_root) if has_custom_root else None,
            timeout_seconds=job.execution.timeout_seconds,
            call_size=job.queue.call_size,
        )

    def reattach_arrays(self) -> set[int]:
        """Reattach to orphaned arrays that contain this step's units. Return those units' indexes."""
        reattached_indexes: set[int] = set()
        unit_indexes = None
        for array in (
            lock_orphaned_arrays(self.launcher.root, self.work_digest) if self.job.reusable else ()
        ):
            unit_indexes = self.job.get_unit_indexes() if unit_indexes is None else unit_indexes
            previous_count = len(reattached_indexes)
            for number, keys in enumerate(array.manifest.keys):
                indexes = [unit_indexes.pop(key, None) for key in keys]
                reattached_indexes.update(index for index in indexes if index is not None)
                array.chunks.append(Chunk(array, TaskFiles(array.path, number), indexes))
            if len(reattached_indexes) > previous_count:
                self.arrays.append(array)
                if (
                    array.manifest.asked != self._initial_arguments
                    and self.launcher.cancel_pending_tasks(array)
                ):
                    array.withdrawn = True
                    self.job.log_message(
                        f"cancelled the pending tasks of Slurm job {array.job_id}, "
                        "which requested different resources"
                    )
            else:
                array.release()
        return reattached_indexes

    def take_unsubmitted_units(self, reattached_indexes: set[int]) -> Iterator[Unit]:
        queue = self.job.queue
        while queue.pending_count and not self.job.cancelled.is_set():
            yield from (
                unit
                for unit in queue.take_chunk(_BLOCK_SIZE)
                if unit.index not in reattached_indexes
            )

    def compute_chunk_size(
        self, count: int, request: ResourceRequest, max_tasks: int = _DEFAULT_MAX_TASKS
    ) -> int:
        """Return the units per task: one task per slot, unless `execution` sets a size."""
        execution, call_size = self.job.execution, self.job.queue.call_size
        if "units_per_worker" in execution.model_fields_set:
            return execution.units_per_worker * call_size
        tasks = execution.max_workers or min(self.launcher.slot_count, max_tasks)
        calls = math.ceil(count / call_size / tasks)
        if seconds := execution.estimated_seconds:
            calls = max(calls, math.ceil(_MIN_TASK_SECONDS / seconds))
            calls = min(calls, int(request.minutes * 60 / 2 / seconds))
        return max(calls, 1) * call_size

    def write_arrays(
        self, units: Iterator[Unit], count: int, size: int, request: ResourceRequest
    ) -> None:
        """Write `count` units to new arrays, `size` units per task."""
        stages, tasks = self.task.stages, math.ceil(count / size)
        spec = structs.replace(self._spec, alone=request.alone)
        limit = min(self.launcher.max_array_size, self.launcher.config.max_array_size or tasks)
        for start in range(0, tasks, max(limit, 1)):
            ids, numbers = [s.step_id for s in stages], [s.step_number for s in stages]
            manifest = Manifest(request, ids, numbers, [], self._initial_arguments)
            array = Array.create(self.launcher.root, self.work_digest, manifest, spec)
            self.arrays.append(array)
            for _ in range(min(limit, tasks - start)):
                array.add_chunk(_split_into_blocks(islice(units, size)), self.job.workspace.path)
            array.write_manifest()


def _pickle_portable_task(task: Task) -> bytes:
    """Pickle `task` without the environment variables and library paths, which the node supplies."""
    library_prefixes = tuple(f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix))
    paths = tuple(
        path or task.cwd for path in task.sys_path if not path.startswith(library_prefixes)
    )
    return pickle.dumps(replace(task, environ={}, sys_path=paths))


def _split_into_blocks(units: Iterator[Unit]) -> Iterator[list[Unit]]:
    block, size = [], 0
    for unit in units:
        block.append(unit)
        size += unit.count_inline_bytes()
        if size > MEMORY_BUDGET // 2 or len(block) == _BLOCK_SIZE:
            yield block
            block, size = [], 0
    if block:
        yield block
