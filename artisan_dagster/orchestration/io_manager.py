"""`ArtifactIOManager`: the store as a Dagster IO manager."""

import os
from typing import Any

import dagster as dg
from pydantic import Field, PrivateAttr

from artisan_dagster.core.errors import InputError, StoreError, format_names
from artisan_dagster.core.records import StepRecord
from artisan_dagster.execution.run import Run
from artisan_dagster.llm.endpoints import read_endpoints
from artisan_dagster.operations.settings import Backend, CachePolicy, FailurePolicy, parse_enum
from artisan_dagster.orchestration import metadata, tables
from artisan_dagster.orchestration.endpoints import ModelEndpoints
from artisan_dagster.orchestration.names import format_asset_key
from artisan_dagster.orchestration.output import AS_STREAM, StepOutput, get_stream
from artisan_dagster.orchestration.slurm import SlurmCluster
from artisan_dagster.storage.leases import Lease
from artisan_dagster.store.bindings import Binding, find_bindings, record_binding
from artisan_dagster.store.layout import resolve_local_path
from artisan_dagster.store.store import Store

_ENUM_FIELDS: dict[str, Any] = {
    "failure_policy": FailurePolicy,
    "cache_policy": CachePolicy,
    "backend": Backend,
}


class ArtifactIOManager(dg.ConfigurableIOManager):
    """Binds Dagster outputs to streams in the store at `delta_root`, and attaches their provenance.

    An op that runs a step receives streams. Any other op or asset receives its annotated type: a
    Polars, Arrow or pandas table, `list[Artifact]`, or by default a lazy sequence of artifacts.
    The fields are those of `PipelineManager.create`.

    Example:
        dg.Definitions(
            assets=build_assets(screen),
            resources={"artisan_io_manager": ArtifactIOManager(delta_root="runs/delta")},
        )
    """

    delta_root: str = Field(description="The store directory. Created if it does not exist.")
    staging_root: str | None = Field(default=None, description="Directory for worker results.")
    working_root: str | None = Field(default=None, description="Parent of the working directories.")
    files_root: str | None = Field(default=None, description="Directory for large files.")
    failure_policy: str = Field(default="continue", description=FailurePolicy.__doc__)
    cache_policy: str = Field(default="all_succeeded", description=CachePolicy.__doc__)
    backend: str = Field(default="local", description=Backend.__doc__)
    preserve_working: bool = Field(default=False, description="Keep the working directories.")
    preserve_staging: bool = Field(default=False, description="Keep the workers' result logs.")
    skip_cache: bool = Field(default=False, description="Run every item of every step.")
    slurm: dg.ResourceDependency[SlurmCluster | None] = None  # type: ignore[assignment]
    endpoints: dg.ResourceDependency[ModelEndpoints | None] = None  # type: ignore[assignment]

    _store: Store | None = PrivateAttr(default=None)
    _lease: Lease | None = PrivateAttr(default=None)

    def __init__(self, **fields: Any) -> None:
        known = type(self).model_fields
        if unknown := fields.keys() - known.keys():
            raise InputError(
                f"ArtifactIOManager has no field {format_names(unknown)}. "
                f"It has {format_names(known, limit=20)}."
            )
        for name, value in fields.items():
            if name == "endpoints" and value is not None:
                fields[name] = ModelEndpoints.from_argument(value)
            elif isinstance(value, os.PathLike):
                fields[name] = os.fspath(value)
            elif name == "slurm" and value is not None:
                fields[name] = SlurmCluster.from_argument(value)
            elif name in _ENUM_FIELDS and not isinstance(value, dg.EnvVar):
                fields[name] = parse_enum(_ENUM_FIELDS[name], value, name).value
        super().__init__(**fields)

    def open_store(self) -> Store:
        if self._store is None:
            self._store = Store.create(
                self.delta_root, files_root=self.files_root, staging_root=self.staging_root
            )
        return self._store

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        if self._lease:
            self._lease.remove()

    def start_run(self, **run_fields: Any) -> Run:
        """Return the `Run` for a step, and acquire a lease that protects its outputs from gc."""
        self._lease = self._lease or self.open_store().acquire_lease([run_fields["run_id"]])
        settings = {
            name: parse_enum(kind, getattr(self, name), name) for name, kind in _ENUM_FIELDS.items()
        }
        if self.working_root:
            settings["working_root"] = resolve_local_path(self.working_root)
        return Run(
            store=self.open_store(),
            orchestrator="dagster",
            slurm=self.slurm.to_slurm_config() if self.slurm else None,
            endpoints=self.endpoints.to_endpoints() if self.endpoints else read_endpoints(),
            skip_cache=self.skip_cache,
            preserve_working=self.preserve_working,
            preserve_staging=self.preserve_staging,
            **settings,
            **run_fields,
        )

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        if not isinstance(obj, StepOutput):
            raise InputError(
                f"ArtifactIOManager stores the outputs of operations, not a {type(obj).__name__}. "
                f"Leave {context.step_key!r} on another IO manager: its table or paths can feed an "
                "operation from there."
            )
        partitioned = context.has_asset_key and context.has_asset_partitions
        binding = Binding(
            run_id=context.run_id,
            output=_get_output_name(context),
            asset_key=_get_asset_key(context),
            partition=str(context.asset_partition_key) if partitioned else None,
            step_id=obj.commit.record.step_id,
            role=obj.role,
        )
        record_binding(obj.store, binding)
        context.add_output_metadata(metadata.build_output_metadata(obj))

    def load_input(self, context: dg.InputContext) -> Any:
        partitions: list[str | None] = [None]
        if context.has_asset_key and context.has_asset_partitions:
            partitions = [str(key) for key in context.asset_partition_keys]
        by_partition = self._find_run_bindings(context.upstream_output)
        asset = _get_asset_key(context)
        if asset and not by_partition.keys() >= set(partitions):
            by_partition = find_bindings(self.open_store(), asset_key=asset) | by_partition
        if missing := [key for key in partitions if key not in by_partition]:
            name = asset or context.name
            partition_text = (
                f" for partition {format_names(missing)}" if missing[0] is not None else ""
            )
            raise dg.Failure(
                f"{name!r} is not in the store at {self.delta_root}{partition_text}. Materialize it first.",
                allow_retries=False,
            )
        streams = {
            key: get_stream(self.get_step_record(by_partition[key]), by_partition[key].role)
            for key in partitions
        }
        if (context.definition_metadata or {}).get(AS_STREAM):
            return streams[partitions[0]] if len(streams) == 1 else list(streams.values())
        return tables.load_streams(
            self.open_store().with_held(), streams, context.dagster_type.typing_type
        )

    def _find_run_bindings(self, source: dg.OutputContext | None) -> dict[str | None, Binding]:
        """Return the bindings of `source` in this run, or in the run that it re-executes."""
        try:
            filters = source and {"run_id": source.run_id, "output": _get_output_name(source)}
        except dg.DagsterInvariantViolationError:  # The asset is outside the run.
            return {}
        return find_bindings(self.open_store(), **filters) if filters else {}

    def get_step_record(self, binding: Binding) -> StepRecord:
        """Return the record of the step in `binding`, or raise `StoreError` if it was deleted."""
        for record in self.open_store().history.get_steps_by_id([binding.step_id]).values():
            return record
        raise StoreError(
            f"The step that produced {binding.asset_key or binding.output!r} has been deleted from "
            "the store. Materialize it again."
        )


def _get_asset_key(context: dg.InputContext | dg.OutputContext) -> str | None:
    return format_asset_key(context.asset_key) if context.has_asset_key else None


def _get_output_name(context: dg.OutputContext) -> str:
    return f"{context.step_key}.{context.name}"
