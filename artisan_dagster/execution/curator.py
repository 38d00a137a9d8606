"""Runs a curator in this process, and validates its result."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import (
    InputError,
    StepError,
    StoreError,
    UnstorableValueError,
    format_names,
)
from artisan_dagster.core.records import MEMORY_BUDGET, Persistence, Status, UnitResult
from artisan_dagster.execution import outputs
from artisan_dagster.execution.collector import Collector
from artisan_dagster.execution.grouping import group_inputs
from artisan_dagster.execution.inputs import StepInputs
from artisan_dagster.execution.run import Progress, Run
from artisan_dagster.execution.warmup import prestart_workers
from artisan_dagster.fingerprint.code_hashing import fingerprint_operation
from artisan_dagster.operations.params import to_display_json
from artisan_dagster.operations.phases import ArtifactResult, PassthroughResult
from artisan_dagster.planning.segment import Segment, get_operation
from artisan_dagster.store.artifact_store import ArtifactStore
from artisan_dagster.store.frames import to_id_series
from artisan_dagster.store.store import PendingCommit
from artisan_dagster.worker.lineage import LineageResolver, LineageRules, check_roles
from artisan_dagster.worker.runner import describe_error
from artisan_dagster.worker.task import Unit

_MAX_SLICE_LENGTH = 20_000


class CuratorRun:
    """One run of a curator, which populates `pending`.

    A curator with `independent_items` is called on slices of its input, so that memory is bounded
    and an invalid item does not fail the others.
    """

    def __init__(
        self, segment: Segment, inputs: StepInputs, run: Run, pending: PendingCommit
    ) -> None:
        self.segment, self.inputs, self.run, self.pending = segment, inputs, run, pending
        self.step, self.record = segment.steps[0], pending.record
        self.operation = get_operation(self.step)
        self.artifact_store = ArtifactStore.for_step(run.store, inputs.scope, inputs.files)
        self.collector = Collector(run.store, pending)
        self.output_ids: dict[str, list[pl.Series]] = {role: [] for role in self.step.output_types}
        self.types: dict[str, set[str]] = {role: set() for role in self.step.output_types}
        self.is_passthrough = False
        self._files_added = False

    def __call__(self) -> None:
        step, record, inputs, operation = self.step, self.record, self.inputs, self.operation
        record.code_version = fingerprint_operation(operation).digest
        input_stream_ids = [stream.stream_id for stream in (*inputs.scope.wired, *inputs.implicit)]
        self.pending.leases.append(
            self.run.store.acquire_lease([self.run.run_id, *input_stream_ids])
        )
        columns = dict.fromkeys(inputs.streams, outputs.EMPTY_IDS) | group_inputs(
            operation, inputs, record.metadata
        )
        if (
            inputs.files
            and ArtifactTypes.ROWS not in step.output_types.values()  # Row steps run on threads.
            and not self.run.dry_run
            and not self.run.store.catalog.filter_stored_streams(list(inputs.unstored))
        ):
            prestart_workers(self.run.backend, 2)
        streams = None
        if operation.execution.batch_size is None:
            streams = {
                role: inputs.add_stream(ids, ArtifactTypes.ANY).stream_id
                for role, ids in columns.items()
            }
        self.rules = LineageRules.from_operation(operation, step.number, streams)

        total, done_count = max(map(len, columns.values()), default=0), 0
        sliced = operation.independent_items and streams is None and len(columns) == 1
        for size in self._compute_slice_lengths(columns) if sliced else [total]:
            self._call_curator(
                {role: ids.slice(done_count, size) for role, ids in columns.items()}, sliced
            )
            done_count += size
            if self.run.on_progress and sliced:
                self.run.on_progress(
                    Progress(step.name, done_count, len(self.collector.failed_indexes), total)
                )
            failed = self.collector.failed_indexes and self.run.fails_fast(step)
            if failed or (self.run.cancelled.is_set() and done_count < total):
                record.total_count, record.failed_count = total, len(self.collector.failed_indexes)
                return outputs.finish_without_outputs(
                    step, record, Status.FAILED if failed else Status.CANCELLED
                )
        self._record_outputs()

    def _compute_slice_lengths(self, columns: Mapping[str, pl.Series]) -> list[int]:
        """Return the slice lengths, each within `MEMORY_BUDGET` and `_MAX_SLICE_LENGTH`."""
        (ids,) = columns.values()
        files = self.inputs.files
        if files.keys() >= set(ids.head(1)) and len(files) == len(ids):
            sizes = pl.Series([record.size_bytes for record in files.values()])
        else:
            sizes = self.inputs.catalog.describe_artifacts(ids, "size_bytes")["size_bytes"]
        cost = sizes.clip(MEMORY_BUDGET // _MAX_SLICE_LENGTH).cum_sum() // MEMORY_BUDGET
        return cost.rle().struct.field("len").to_list()

    def _call_curator(self, columns: dict[str, pl.Series], sliced: bool) -> None:
        frames = {role: ids.to_frame("artifact_id") for role, ids in columns.items()}
        try:
            result: Any = self.operation.execute_curator(
                frames, self.step.number, self.artifact_store
            )
            if not isinstance(result, ArtifactResult | PassthroughResult):
                kind = type(result).__name__
                raise InputError(
                    f"A curator returns an ArtifactResult or a PassthroughResult, not {kind}."
                )
            if not result.success:
                raise StepError(result.error or "The operation returned success=False.")
            if isinstance(result, PassthroughResult):
                self._add_passthrough(result, columns)
            else:
                self._add_artifacts(result, columns)
        except Exception as error:
            is_unstorable = isinstance(error, UnstorableValueError)
            if isinstance(error, InputError | StoreError) and not is_unstorable:
                raise
            if not sliced:
                raise StepError(describe_error(error)[0]) from error
            return self._isolate_failures(columns, error)
        self.record.metadata |= to_display_json(result.metadata)

    def _isolate_failures(self, columns: dict[str, pl.Series], error: Exception) -> None:
        """Bisect a failed slice, and record a failure for each single item that raises."""
        ((role, ids),) = columns.items()
        if len(ids) > 1:
            for half in (ids.head(len(ids) // 2), ids.slice(len(ids) // 2)):
                self._call_curator({role: half}, sliced=True)
            return
        step_id = self.record.step_id
        unit = Unit(0, "", {role: list(self.artifact_store.records(ids, content=False))})
        failure = unit.create_failure(step_id, *describe_error(error))
        self.record.metadata.setdefault("error", f"{failure.item}: {failure.error}")
        self.collector.add_results([UnitResult(0, None, "", step_id, [], [], [failure])])

    def _add_files(self) -> None:
        """Add the input file references to the batch, once the curator has returned a result."""
        if not self._files_added:
            self._files_added = True
            files = list(self.inputs.files.values())
            for start in range(0, len(files), _MAX_SLICE_LENGTH):
                self.collector.add_records(files[start : start + _MAX_SLICE_LENGTH])
            self.collector.batch.streams |= self.inputs.unstored

    def _add_artifacts(self, result: ArtifactResult, columns: Mapping[str, pl.Series]) -> None:
        inputs = {
            role: list(self.artifact_store.records(ids, content=False))
            for role, ids in columns.items()
            if len(ids)
        }
        scope_ids: set[str] = set()

        def is_known(artifact_id: str) -> bool:
            if not scope_ids:
                scope_ids.update(self.inputs.scope.ids)
            return artifact_id in scope_ids or self.artifact_store.artifact_exists(artifact_id)

        records_by_role = LineageResolver(self.rules, inputs, result, is_known).resolve_records()
        self._add_files()
        for role, records in records_by_role.items():
            persistence = self.segment.persistence[self.step.output(role)]
            for record in records:
                record.fate = persistence
            self.types[role].update(record.artifact_type for record in records)
            self.output_ids[role].append(to_id_series(record.artifact_id for record in records))
        self.collector.add_records(
            [record for records in records_by_role.values() for record in records]
        )

    def _add_passthrough(self, result: PassthroughResult, columns: Mapping[str, pl.Series]) -> None:
        check_roles(self.rules.specs, result.passthrough, may_be_empty=True)
        input_ids = pl.concat([outputs.EMPTY_IDS, *map(to_id_series, columns.values())])
        input_types = {stream.artifact_type for stream in self.inputs.scope.wired if stream.count}
        for role, returned_ids in result.passthrough.items():
            ids = _validate_ids(str(role), returned_ids)
            other_ids = ids.filter(~ids.is_in(input_ids.implode()))
            if unknown_ids := set(other_ids) - set(
                self.inputs.catalog.describe_artifacts(other_ids)["artifact_id"]
            ):
                raise InputError(
                    f"{self.operation.name} passed on {format_names(sorted(unknown_ids))} in {str(role)!r}, "
                    f"but no such artifact exists. Valid ids are those of its {len(input_ids):,} inputs, "
                    f"such as {format_names(input_ids.head(3))}."
                )
            types = input_types
            if len(other_ids) or len(types) != 1 or ArtifactTypes.ANY in types:
                types = set(
                    self.inputs.catalog.describe_artifacts(ids, "artifact_type")[
                        "artifact_type"
                    ].unique()
                )
            declared = self.rules.specs[role].artifact_type
            if len(ids) and (
                invalid := [type_ for type_ in types if not ArtifactTypes.matches(declared, type_)]
            ):
                raise InputError(
                    f"The output {str(role)!r} is declared as {declared!r}, but holds {invalid[0]!r}."
                )
            self.types[role] |= types
            self.output_ids[role].append(ids)
        self.is_passthrough = True

    def _record_outputs(self) -> None:
        self._add_files()
        promote = []
        for role, parts in self.output_ids.items():
            ids = pl.concat([outputs.EMPTY_IDS, *parts]).unique(maintain_order=True)
            types, persistence = self.types[role], self.segment.persistence[self.step.output(role)]
            artifact_type = next(iter(types)) if len(types) == 1 else self.step.output_types[role]
            if self.is_passthrough and not self.inputs.has_held_streams:
                persistence = Persistence.STORED
            stream = outputs.add_output(
                self.record, role, ids, artifact_type, persistence, made=not self.is_passthrough
            )
            self.pending.batch.streams[stream.stream_id] = ids
            promote += (
                [ids] if self.inputs.has_held_streams and persistence == Persistence.STORED else []
            )
        self.pending.promoted_ids = pl.concat(promote) if promote else None
        self.record.failed_count = len(self.collector.failed_indexes)
        output_count = sum(stream.count for stream in self.record.outputs.values())
        self.record.total_count = output_count + self.record.failed_count


def _validate_ids(role: str, returned_ids: Sequence[Any] | pl.Series) -> pl.Series:
    if (
        isinstance(returned_ids, pl.Series)
        and returned_ids.dtype == pl.String
        and not returned_ids.has_nulls()
    ):
        return to_id_series(returned_ids)
    items = [returned_ids] if isinstance(returned_ids, str) else list(returned_ids)
    if isinstance(returned_ids, str) or not set(map(type, items)) <= {str}:
        invalid = next(
            (type(item).__name__ for item in items if not isinstance(item, str)), "one string"
        )
        raise InputError(
            f"The output {role!r} must be a list of ids, not of {invalid}. Use artifact.artifact_id."
        )
    return to_id_series(items)
