"""`build_definitions` and `build_asset_job`: pipelines with their jobs and their store."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import dagster as dg

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError
from artisan_dagster.curators.ingest_files import IngestData
from artisan_dagster.operations.params import Patch, instantiate_definition
from artisan_dagster.operations.settings import Backend
from artisan_dagster.orchestration import names
from artisan_dagster.orchestration.assets import build_assets, get_pipeline_name
from artisan_dagster.orchestration.endpoints import ModelEndpoints
from artisan_dagster.orchestration.io_manager import ArtifactIOManager
from artisan_dagster.orchestration.recording import PipelineFunction, Recorder
from artisan_dagster.planning.composite import CompositeDefinition
from artisan_dagster.planning.step import Paths
from artisan_dagster.planning.wiring import parse_sources
from artisan_dagster.store.layout import StrPath

_MAX_CONCURRENT_SLURM_STEPS = 16


def build_definitions(
    *pipelines: PipelineFunction,
    delta_root: StrPath,
    name: str | None = None,
    executor_def: dg.ExecutorDefinition | None = None,
    run_tags: Mapping[str, str] | None = None,
    **options: Any,
) -> dg.Definitions:
    """Return the assets of `pipelines`, a job named after each, and their IO managers.

    `options` are those of `build_assets` and the fields of `ArtifactIOManager`. Each pipeline has
    its own resource, `<name>_io_manager`, so the result merges with any other definitions.

    A job's steps run sequentially in one process and share a warm worker pool. Pass
    `executor_def=dg.multiprocess_executor` to run independent steps in parallel. That is the
    default with `backend="slurm"`, where a step mostly waits.

    Example:
        defs = dg.Definitions.merge(build_definitions(screen, delta_root="runs/delta"), my_defs)
    """
    if not pipelines or (name and len(pipelines) > 1):
        raise InputError("Pass one or more pipeline functions, and name= only with one.")
    settings = {key: options.pop(key) for key in ArtifactIOManager.model_fields if key in options}
    if (endpoints := settings.get("endpoints")) is not None:
        endpoints = settings["endpoints"] = ModelEndpoints.configure_with_defaults(endpoints)
    manager = ArtifactIOManager(delta_root=delta_root, **settings)
    slurm_executor = dg.multiprocess_executor.configured(
        {"max_concurrent": _MAX_CONCURRENT_SLURM_STEPS}
    )
    executor_def = executor_def or (
        slurm_executor if manager.backend == Backend.SLURM else dg.in_process_executor
    )
    assets: list[dg.AssetsDefinition] = []
    jobs, resources = {}, {}
    for pipeline in pipelines:
        pipeline_name = get_pipeline_name(pipeline, name)
        if (job_name := names.to_identifier(pipeline_name)) in jobs:
            raise InputError(
                f"Two pipelines are named {pipeline_name!r}. Build each separately, with a distinct name=."
            )
        key = options.get("io_manager_key", f"{job_name}_io_manager")
        steps = build_assets(pipeline, name=pipeline_name, **options | {"io_manager_key": key})
        assets += steps
        resources[key] = manager
        jobs[job_name] = dg.define_asset_job(
            job_name,
            selection=steps,
            description=inspect.getdoc(
                pipeline.func if isinstance(pipeline, partial) else pipeline
            ),
            executor_def=executor_def,
            run_tags={**(run_tags or {}), "artisan/pipeline": pipeline_name},
        )
    if endpoints is not None:
        resources[f"{next(iter(jobs))}_endpoints"] = endpoints
    return dg.Definitions(assets=assets, jobs=list(jobs.values()), resources=resources)


def build_asset_job(
    composite: type[CompositeDefinition],
    inputs: Mapping[str, Any] | None = None,
    params: Patch = None,
    *,
    delta_root: StrPath,
    name: str | None = None,
    **options: Any,
) -> dg.JobDefinition:
    """Return an expanded composite as a job with one asset per inner step.

    `inputs` maps roles to files, directories and globs, or to artifact ids. `options` are those of
    `build_definitions`. The job includes its IO manager, so it runs standalone or in
    `Definitions(jobs=...)`. To show the assets in the lineage graph, call `pipeline.expand` in a
    pipeline function.

    Example:
        job = build_asset_job(TransformAndScore, {"dataset": "data/"}, delta_root="runs/delta")
        job.execute_in_process()
    """
    if not (isinstance(composite, type) and issubclass(composite, CompositeDefinition)):
        raise InputError(
            f"build_asset_job takes a CompositeDefinition subclass, not {composite!r}."
        )
    specs = instantiate_definition(composite, params).get_input_specs()

    def expand_composite(pipeline: Recorder) -> None:
        wired = dict(inputs or {})
        for role, value in wired.items():
            takes_data = role in specs and specs[role].artifact_type != ArtifactTypes.FILE_REF
            if (
                takes_data
                and not composite.takes_paths
                and isinstance(parse_sources(value)[0], Paths)
            ):
                wired[role] = pipeline.run(IngestData, value, name=f"ingest_{role}").output("data")
        pipeline.expand(composite, wired, params)

    expand_composite.__doc__, name = composite.description, name or composite.name
    # A job does not add its assets to a code location, which rejects checks on unknown assets.
    options["declare_checks"] = False
    definitions = build_definitions(expand_composite, delta_root=delta_root, name=name, **options)
    return definitions.resolve_job_def(names.to_identifier(name))
