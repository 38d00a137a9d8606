"""Wraps a row operator as an operation, with one unit per shard or one for the entire table."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar, Self

import polars as pl
import pyarrow as pa
from pydantic import BaseModel, create_model

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.artifacts.shards import RowEventsArtifact, RowsArtifact
from artisan_dagster.core import cancellation, identity
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.llm.credentials import resolve_endpoint
from artisan_dagster.llm.endpoints import Endpoint
from artisan_dagster.operations.environments import FileHasher, KeyParts
from artisan_dagster.operations.phases import ExecuteInput
from artisan_dagster.operations.settings import ExecutionConfig, ResourceConfig
from artisan_dagster.operations.specs import InputSpec
from artisan_dagster.operations.table_operation import RunEnvironment, Scheduling
from artisan_dagster.rows.api.manifest import Kind
from artisan_dagster.rows.api.params_schema import build_params_model, dump_params
from artisan_dagster.rows.api.row_operator import (
    RowOperator,
    check_operator,
    get_hook,
    resolve_operator_params,
)
from artisan_dagster.rows.api.run_context import InputReader, OperatorRuntime
from artisan_dagster.rows.operators.engines import processes
from artisan_dagster.rows.operators.engines.catalogs import EngineOperator
from artisan_dagster.rows.steps import drafts
from artisan_dagster.rows.steps.table_step import ROWS, TableStep
from artisan_dagster.rows.table.columns import OCCURRENCE, SPLIT
from artisan_dagster.rows.validation.invocation import OperatorInvoker, count_rows
from artisan_dagster.rows.validation.operator_result import ValidatedBatch

ShardDrafts = tuple[RowsArtifact, RowEventsArtifact]

# Data-Juicer runs in separate processes, one per thread.
_THREAD_SAFE_PACKAGES = (
    "artisan_dagster.rows.operators.native.",
    "artisan_dagster.rows.operators.datajuicer.",
)
_MEMORY_GB = {"light": 4, "medium": 8, "heavy": 16}


@dataclass(frozen=True)
class OperatorBinding:
    """An operator with its recipe's settings. Empty `content_columns` accepts the table's."""

    operator: RowOperator
    seed: int = 0
    content_columns: tuple[str, ...] = ()


class RowStep(TableStep):
    """The base of the classes that `row_operation` creates."""

    class InputRole(StrEnum):
        rows = ROWS

    inputs = {ROWS: InputSpec(artifact_type=ArtifactTypes.ROWS, materialize=False)}
    binding: ClassVar[OperatorBinding]

    params: BaseModel

    def model_post_init(self, context: Any) -> None:
        resolve_operator_params(self.binding.operator, self.param_values)
        is_dataset_scope = self.binding.operator.manifest.scope == "dataset"
        if self.execution.artifacts_per_unit != (expected := "all" if is_dataset_scope else 1):
            self.execution = self.execution.model_copy(update={"artifacts_per_unit": expected})

    @property
    def param_values(self) -> dict[str, Any]:
        return dump_params(self.params)

    @property
    def run_environment(self) -> RunEnvironment | None:
        """The current run, which is not part of the cache key. None in a direct call."""
        return self.__dict__.get("_run_environment")

    @property
    def endpoint(self) -> Endpoint | None:
        """The model endpoint for the operator's role. None without a role or outside a run."""
        if not self.run_environment:
            return None
        manifest = self.binding.operator.manifest
        role = manifest.resources.endpoint_role
        return resolve_endpoint(self.run_environment.endpoints, role, manifest.ref)

    def __reduce__(self) -> tuple[Any, ...]:
        # The worker recreates the class, which validates the params again.
        settings = {"execution": self.execution, "resources": self.resources}
        return _unpickle_step, (self.binding, self.param_values, settings, self.run_environment)

    def bind_run(self, run_environment: RunEnvironment) -> Self:
        get_hook(self.binding.operator, "check_ready")()
        bound = self.model_copy()
        bound.__dict__["_run_environment"] = run_environment
        if bound.endpoint and not self.execution.max_workers:
            # The step is I/O-bound, and each extra worker would add `max_parallel` requests.
            bound.execution = self.execution.model_copy(update={"max_workers": 1})
        return bound

    def get_scheduling(self) -> Scheduling:
        operator, endpoint = self.binding.operator, self.endpoint
        return Scheduling(
            thread_safe=type(operator).__module__.startswith(_THREAD_SAFE_PACKAGES),
            needs_secret_variable=bool(
                endpoint and endpoint.api_key_env and not endpoint.api_key_file
            ),
            dagster_pool=operator.manifest.resources.queue,
        )

    def warm_up(self) -> None:
        if isinstance(operator := self.binding.operator, EngineOperator):
            processes.prestart_process(operator.engine)

    def code_parts(self) -> list[Any]:
        operator = self.binding.operator
        return [*get_hook(operator, "code_parts")(), operator.manifest.identity]

    def get_tooling_parts(self, content: FileHasher) -> dict[str, KeyParts]:
        operator = self.binding.operator
        parts: KeyParts = {
            "operator": operator.manifest.ref,
            "seed": str(self.binding.seed),
            "content_columns": ", ".join(sorted(self.binding.content_columns)),
        }
        for name, value in get_hook(operator, "key_parts")().items():
            parts[name] = value if isinstance(value, str) else identity.encode_canonical_json(value)
        files = get_hook(operator, "files_for")(
            resolve_operator_params(operator, self.param_values)
        )
        for index, path in enumerate(map(Path, files), 1):
            parts[f"file {index} ({path.name})"] = content(path) or "(missing)"
        if endpoint := self.endpoint:
            parts |= {f"endpoint {name}": value for name, value in endpoint.get_key_parts().items()}
        return {"tool": parts, "environment": {}}

    def execute(self, inputs: ExecuteInput) -> list[ShardDrafts]:
        shards: list[RowsArtifact] = inputs.inputs[ROWS]
        operator, first_shard = self.binding.operator, shards[0]
        content_columns = self._resolve_content_columns(first_shard)

        def read(names: list[str]) -> Iterator[pa.Table]:
            return map_in_threads(lambda shard: shard.read(names), shards)

        is_dataset_scope = operator.manifest.scope == "dataset"
        row_count = sum(shard.row_count for shard in shards)
        source = (
            InputReader(first_shard.row_schema, row_count, read)
            if is_dataset_scope
            else first_shard.read()
        )
        with self._open_model_proxy(source) as model_proxy:
            runtime = OperatorRuntime(
                seed=self.binding.seed,
                endpoint=model_proxy,
                scratch_directory=inputs.execute_dir,
                cancelled=cancellation.cancel_event.get().is_set,
                cache_dir=self.run_environment.cache_dir if self.run_environment else None,
            )
            invoker = OperatorInvoker(operator, self.param_values, content_columns, runtime)
            validated = (
                invoker.run_on_dataset(source) if is_dataset_scope else invoker.run_on_rows(source)
            )

        def draft_shard(index: int) -> ShardDrafts:
            return self._create_drafts(
                shards[index], parts[index], inputs.execute_dir / f"{index}.parquet"
            )

        parts = list(_split_by_shard(validated, shards))
        return list(map_in_threads(draft_shard, range(len(shards))))

    def _open_model_proxy(self, source: pa.Table | InputReader) -> AbstractContextManager[Any]:
        run_environment, endpoint, operator = (
            self.run_environment,
            self.endpoint,
            self.binding.operator,
        )
        if not (run_environment and endpoint):
            return nullcontext()
        from artisan_dagster.rows.steps.model_session import open_model_proxy  # It imports aiohttp.

        return open_model_proxy(
            endpoint,
            operator.manifest,
            resolve_operator_params(operator, self.param_values),
            source,
            cache_dir=run_environment.cache_dir,
            skip_cache=run_environment.skip_cache,
            step_id=run_environment.step_id,
            step_name=run_environment.step_name,
            cancelled=cancellation.cancel_event.get().is_set,
        )

    def _resolve_content_columns(self, shard: RowsArtifact) -> list[str]:
        actual: list[str] = shard.metadata["content_columns"]
        if (expected := self.binding.content_columns) and set(expected) != set(actual):
            raise OperatorError(
                "column_protected",
                f"The recipe's content_columns are {list(expected)}, but this table's rows are keyed "
                f"by {actual}. Set the same columns, or omit content_columns from the recipe.",
            )
        return actual

    def _create_drafts(
        self, shard: RowsArtifact, validated: ValidatedBatch, path: Path
    ) -> ShardDrafts:
        name, counts = shard.original_name or "", count_rows(validated.events, shard.row_count)
        # A user's operator may overwrite its output buffers.
        cache_in_memory = self.get_scheduling().thread_safe
        if validated.rewritten:
            content_columns = shard.metadata["content_columns"]
            rows = drafts.draft_rows(
                validated.rows, name, content_columns, shard, path, cache_in_memory=cache_in_memory
            )
        else:
            splits = validated.rows[SPLIT] if counts["rows_split_assigned"] else None
            rows = drafts.draft_view(shard, validated.row_positions["position"], splits)
        metadata = {
            "operator": self.binding.operator.manifest.ref,
            "counts": counts,
            "unnumbered": validated.rows[OCCURRENCE].null_count,
            "report": validated.report,
        }
        return rows, drafts.draft_events(
            validated.events, name, shard, metadata, cache_in_memory=cache_in_memory
        )


def _split_by_shard(
    validated: ValidatedBatch, shards: Sequence[RowsArtifact]
) -> Iterator[ValidatedBatch]:
    """Split a dataset-scope result at the shard boundaries. The first part gets the report."""
    if len(shards) == 1:
        yield validated
        return
    start = 0
    for index, shard in enumerate(shards):
        is_last = index == len(shards) - 1
        ends = pl.Series([start, start + shard.row_count + is_last])
        (row, end_row), (event, end_event) = (
            frame["position"].search_sorted(ends, side="left")
            for frame in (validated.row_positions, validated.events)
        )
        yield replace(
            validated,
            rows=validated.rows.slice(row, end_row - row),
            row_positions=validated.row_positions[row:end_row].with_columns(
                pl.col("position") - start
            ),
            events=validated.events[event:end_event],
            report=None if index else validated.report,
        )
        start += shard.row_count


def row_operation(
    operator: RowOperator, *, seed: int = 0, content_columns: Sequence[str] = ()
) -> type[RowStep]:
    """Return an operation that runs `operator` on a table, with the operator's params.

    Example:
        pipeline.run(row_operation(NoShouting()), inputs=table.output("rows"))
    """
    manifest = check_operator(operator)
    execution = ExecutionConfig(artifacts_per_unit="all" if manifest.scope == "dataset" else 1)
    memory_gb = _MEMORY_GB[manifest.resources.memory_class]
    step_class = create_model(
        manifest.name,
        __base__=RowStep,
        __module__=__name__,
        params=(build_params_model(manifest.params_schema), ...),
        execution=(ExecutionConfig, execution),
        resources=(ResourceConfig, ResourceConfig(memory_gb=memory_gb)),
    )
    step_class.name, step_class.description = manifest.name, manifest.description
    step_class.binding = OperatorBinding(operator, seed, tuple(content_columns))
    step_class.cacheable = manifest.kind != Kind.EXPORTER  # Its side effects are outside the store.
    return step_class


def _unpickle_step(
    binding: OperatorBinding,
    params: dict[str, Any],
    settings: dict[str, Any],
    run_environment: RunEnvironment | None,
) -> RowStep:
    step_class = row_operation(
        binding.operator, seed=binding.seed, content_columns=binding.content_columns
    )
    step = step_class(params=params, **settings)  # type: ignore[arg-type]
    step.__dict__["_run_environment"] = run_environment
    return step
