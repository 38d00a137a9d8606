"""Builds a `Job` from a segment's missed units, and runs it on a backend."""

import itertools
import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from importlib import import_module
from typing import Any

import cloudpickle
import polars as pl

from artisan_dagster.artifacts.registry import MODELS, ArtifactTypes
from artisan_dagster.backends import threads
from artisan_dagster.backends.job import Job, ResultBatch, UnitQueue
from artisan_dagster.cache.key_spec import CacheKeySpec
from artisan_dagster.cache.tool_keys import list_tool_files
from artisan_dagster.core.errors import MissingFileError, StepError
from artisan_dagster.execution.run import Run
from artisan_dagster.execution.units import Units
from artisan_dagster.fingerprint.code_serialization import serialize_operations
from artisan_dagster.fingerprint.libraries import get_library_version
from artisan_dagster.fingerprint.random_generators import hash_global_states
from artisan_dagster.operations.settings import Backend
from artisan_dagster.planning.segment import Segment, get_operation
from artisan_dagster.storage.leases import Lease
from artisan_dagster.worker.task import Stage, Task, compute_code_digest

logger = logging.getLogger(__name__)

_BACKEND_MODULES = {
    Backend.IN_PROCESS: "in_process",
    Backend.LOCAL: "local",
    Backend.SLURM: "slurm.sbatch",
    Backend.SLURM_INTRA: "slurm.srun",
}
# Mixed into the global random states for `cacheable = False` steps, so that each run draws new
# numbers and a seeded script stays reproducible. It is per process, as those states are: a counter
# per `Run` would make two pipelines of one script draw the same numbers.
_uncacheable_run_indexes = itertools.count()


def dispatch_units(
    segment: Segment,
    spec_digest: str,
    specs: Sequence[CacheKeySpec],
    units: Units,
    misses: pl.DataFrame,
    run: Run,
    workspace: Lease,
    report: dict[str, Any] | None = None,
) -> Generator[ResultBatch]:
    """Run the units in `misses`, and yield batches of results as they arrive."""
    head, operations = segment.steps[0], [get_operation(step) for step in segment.steps]
    backend, report = head.backend or run.backend, {} if report is None else report
    try:
        for operation in operations:
            operation.check_tooling()
    except MissingFileError as error:
        if not backend.startswith("slurm"):
            raise
        raise MissingFileError(
            f"{error} The coordinator needs it too, for the cache key, even if `setup` provides "
            "it on the nodes."
        ) from None
    stages = tuple(
        Stage(
            step_id=run.get_record_id(step),
            step_name=step.name,
            step_number=step.number,
            code_digest=compute_code_digest(get_operation(step), spec.code.digest),
            seed=spec.seed,
            settings=cloudpickle.dumps(spec.settings),
            ports={role: segment.ports[step.output(role)] for role in step.output_types},
            persistence={
                role: segment.persistence[step.output(role)] for role in step.output_types
            },
            source=segment.get_source_port(step),
            role=next(iter(step.inputs), ""),
        )
        for step, spec in zip(segment.steps, specs, strict=True)
    )
    types = {stream.artifact_type for stream in (*units.inputs.scope.wired, *units.inputs.implicit)}
    types |= {type_ for step in segment.steps for type_ in step.output_types.values()}
    types = set(MODELS) if ArtifactTypes.ANY in types else types
    modules = [
        *(m for spec in specs for m in spec.modules),
        *(MODELS[t].__module__ for t in types & MODELS.keys()),
    ]

    cacheable = not any(spec.uncacheable_reasons for spec in specs)
    random_states = hash_global_states()
    if not all(operation.cacheable for operation in operations):
        run_index = next(_uncacheable_run_indexes)
        random_states = {name: f"{state} {run_index}" for name, state in random_states.items()}

    def build_task(by_value: bool | None) -> Task:
        by_value_modules = [
            module for module in modules if by_value and get_library_version(module) is None
        ]
        try:
            code = (
                b""
                if by_value is None
                else serialize_operations(operations, types, by_value_modules)
            )
        except Exception as error:
            raise StepError(
                f"{head.operation.name} cannot be sent to a worker: {error}. Open connections and "
                "files inside execute, and not in params or in globals."
            ) from error
        return Task(
            spec_digest=spec_digest,
            stages=stages,
            code=code,
            cacheable=cacheable,
            streams=units.streams,
            watched_files={
                path: state for spec in specs for path, state in spec.watched_files.items()
            },
            tools=frozenset(
                file for operation in operations for file in list_tool_files(operation)
            ),
            random_states=random_states,
            staging=workspace.path,
            files_root=run.store.prepare_files_directory(
                spec_digest, queued=backend == Backend.SLURM
            ),
            working_root=run.working_root,
            preserve_working=run.preserve_working,
        )

    operation = operations[0]
    queue = UnitQueue(
        units.load_units(misses, workspace.path),
        misses.height,
        stage=stages[0],
        spec_digest=spec_digest,
        call_size=operation.get_shared_call_size(),
        retries=operation.execution.retries,
    )
    log = run.on_notice or logger.log
    job = Job(
        build_task=build_task,
        operations=operations,
        queue=queue,
        execution=operation.execution,
        resources=operation.resources,
        workspace=workspace,
        fail_fast=run.fails_fast(head),
        fresh_workers=run.skip_cache
        or head.skip_cache
        or any(spec.code.unhashable_reasons for spec in specs),
        cancelled=run.cancelled,
        name=f"{operation.execution.job_name or run.pipeline}.{head.name}",
        key_specs=specs,
        reusable=cacheable and not (run.skip_cache or head.skip_cache),
        get_unit_indexes=lambda: dict(misses.select("unit_key", "unit").iter_rows()),
        slurm=run.slurm,
        secret_variables=[e.api_key_env for e in run.endpoints.values() if e.api_key_env],
        report=report,
        log=lambda level, text: log(level, f"Step {head.name!r}: {text}"),
    )
    name = (
        "threads"
        if backend == Backend.LOCAL and threads.should_use_threads(job)
        else _BACKEND_MODULES[backend]
    )
    with closing(import_module(f"artisan_dagster.backends.{name}").run(job)) as batches:
        for results, log_path in batches:
            if any(result.key is None for result in results):
                report["uncached"] = True  # Read by the next run's miss reasons.
            yield results, log_path
