"""Runs a segment of creators: group the inputs, look up the cache, dispatch, and collect."""

from collections.abc import Iterable
from contextlib import closing

import polars as pl
from msgspec.structs import replace

from artisan_dagster.cache import lookup
from artisan_dagster.cache.key_spec import build_key_spec, compute_segment_digest
from artisan_dagster.cache.keys import compute_step_keys
from artisan_dagster.cache.lookup import LookupResult
from artisan_dagster.cache.miss_reasons import explain_misses
from artisan_dagster.core.records import Persistence, Status
from artisan_dagster.execution import outputs
from artisan_dagster.execution.collector import Collector
from artisan_dagster.execution.finalization import finalize_outputs
from artisan_dagster.execution.grouping import group_inputs
from artisan_dagster.execution.inputs import StepInputs
from artisan_dagster.execution.run import Progress, Run
from artisan_dagster.execution.units import Units
from artisan_dagster.execution.warmup import warm_upcoming_steps
from artisan_dagster.operations.settings import CachePolicy
from artisan_dagster.operations.table_operation import TableOperation
from artisan_dagster.planning.segment import Segment, get_operation, may_create_configs
from artisan_dagster.store.frames import to_id_series
from artisan_dagster.store.store import PendingCommit


class CreatorRun:
    """One run of a segment, which populates `pending`. An unfused step is a segment of one."""

    def __init__(
        self, segment: Segment, inputs: StepInputs, run: Run, pending: PendingCommit
    ) -> None:
        self.segment, self.inputs, self.run, self.pending = segment, inputs, run, pending
        self.step, self.head = segment.steps[0], pending.records[0]
        self.operation = get_operation(self.step)
        self.specs = [
            build_key_spec(step, inputs.hasher, run.store.history) for step in segment.steps
        ]
        self.spec_digest = compute_segment_digest(segment, self.specs)
        self.cacheable = not any(spec.uncacheable_reasons for spec in self.specs)
        for record, spec in zip(pending.records, self.specs, strict=True):
            record.recipe, record.code_version, record.key_parts = (
                self.spec_digest,
                spec.code.digest,
                spec.parts,
            )

    def __call__(self) -> None:
        run, head, store = self.run, self.head, self.run.store
        # Until the step is published, the lease protects its inputs and cached outputs from `gc`.
        input_stream_ids = [
            stream.stream_id for stream in (*self.inputs.scope.wired, *self.inputs.implicit)
        ]
        self.pending.leases.append(
            store.acquire_lease([run.run_id, self.spec_digest, *input_stream_ids])
        )
        if self.inputs.files:  # They are the outputs' parents, so they are committed first.
            self.pending.batch.records += self.inputs.files.values()
            self.pending.batch.streams |= self.inputs.unstored
        use_cache = self.cacheable and not head.skip_cache
        if use_cache and self._reuse_cached_step():
            return
        head.total_count = max((len(ids) for ids in self.inputs.ids.values()), default=1)
        units = Units(
            self.operation,
            self.inputs,
            group_inputs(self.operation, self.inputs, head.metadata),
            self.spec_digest,
        )
        cached = (
            lookup.look_up_units(store, self.segment, self.spec_digest, units.table)
            if use_cache
            else LookupResult.from_misses(units.table)
        )
        collector = Collector(store, self.pending)
        if (
            use_cache
            and run.cache_policy == CachePolicy.STEP_COMPLETED
            and not run.fails_fast(self.step)
        ):
            collector.add_results(lookup.find_earlier_failures(store, head, cached.misses))
            cached.misses = cached.misses.filter(~pl.col("unit").is_in(collector.failed_indexes))
        head.total_count = units.layout.item_count
        head.cached_count = head.total_count - int(cached.misses["items"].sum())
        if cached.misses.height:
            head.metadata["reasons"] = explain_misses(
                store, self.inputs.catalog, self.pending.records, self.specs, units.layout, cached
            )
            self._execute_misses(units, cached.misses, collector)
        self._record_outputs(units, cached, collector)

    def _compute_step_keys(self) -> list[str]:
        return compute_step_keys(
            self.spec_digest, self.segment, self.inputs.streams, self.inputs.scope
        )

    def _reuse_cached_step(self) -> bool:
        """Reuse an earlier record's output streams, so an unchanged step costs nothing per item."""
        earlier = lookup.find_cached_steps(
            self.run.store, self._compute_step_keys(), self.spec_digest
        )
        if earlier and self.step.is_table_step:
            catalog = self.run.store.catalog
            ids = pl.concat(map(catalog.read_stream, earlier[0].outputs.values()))
            earlier = None if len(catalog.check_availability(ids)[0]) else earlier
        for record, before in zip(self.pending.records, earlier or (), strict=False):
            record.total_count = record.cached_count = before.total_count
            record.cache_key, record.status = before.cache_key, before.status
            record.metadata |= {
                k: v for k, v in before.metadata.items() if k not in ("reasons", "slurm")
            }
            step_fields = {
                name: getattr(record, name)
                for name in ("step_id", "step_key", "step_name", "step_number")
            }
            record.outputs = {
                role: replace(stream, **step_fields) for role, stream in before.outputs.items()
            }
        if earlier:
            self._record_fused_inputs()
        return earlier is not None

    def _execute_misses(self, units: Units, misses: pl.DataFrame, collector: Collector) -> None:
        # Imported lazily, because a fully cached run needs no backend.
        from artisan_dagster.execution.dispatch import dispatch_units

        run, item_counts = self.run, units.table["items"]
        warm_upcoming_steps(run)
        workspace = run.store.acquire_workspace(self.pending.leases[0])
        self.pending.leases.append(workspace)
        if units.streams:  # An aggregate's parents must be stored before it is.
            collector.batch.streams |= self.inputs.unstored
            collector.commit_batch()
        total_count, done_count, failed_count = int(misses["items"].sum()), 0, 0

        def count_items(indexes: Iterable[int]) -> int:
            if units.layout.unit_size == 1:
                return len(list(indexes))
            return int(item_counts.gather(list(indexes)).sum())

        batches = dispatch_units(
            self.segment,
            self.spec_digest,
            self.specs,
            units,
            misses,
            run,
            workspace,
            self.head.metadata,
        )
        with closing(batches):
            for results, log_path in batches:
                if log_path and run.preserve_staging:
                    workspace.preserve_result_log(log_path, self.head.step_id)
                collector.add_results(results, log_path)
                if results:
                    done_count += count_items(result.index for result in results)
                    failed_count += count_items(
                        result.index for result in results if result.failures
                    )
                if run.on_progress:
                    run.on_progress(Progress(self.step.name, done_count, failed_count, total_count))
        self.head.executed_count = done_count

    def _record_outputs(self, units: Units, cached: LookupResult, collector: Collector) -> None:
        segment, records, head = self.segment, self.pending.records, self.head
        for record in records:
            record.failed_count = collector.failures_by_step[record.step_id]
        if collector.failed_indexes:  # Every item of a failed batch counts as failed.
            head.failed_count = int(units.table["items"].gather(collector.failed_indexes).sum())
        unfinished = head.cached_count + head.executed_count < head.total_count
        if failure := collector.first_failure:
            head.metadata["error"] = f"{failure.item}: {failure.error}"
        if (failure and self.run.fails_fast(self.step)) or unfinished:
            status = (
                Status.FAILED if failure and self.run.fails_fast(self.step) else Status.CANCELLED
            )
            for step, record in zip(segment.steps, records, strict=True):
                outputs.finish_without_outputs(step, record, status)
            return self._record_fused_inputs()

        new_outputs = collector.get_outputs()
        all_outputs = pl.concat([cached.outputs, new_outputs]).sort("unit", maintain_order=True)
        if self.step.is_table_step and self.run.dry_run and head.executed_count:
            # `finalize_outputs` may revise any shard once all of them exist.
            all_outputs = all_outputs.clear()
        elif isinstance(self.operation, TableOperation):
            all_outputs = finalize_outputs(
                self.operation, self.inputs, all_outputs, collector, head
            )
        promote, counts = [cached.held_ids], {}
        for step, record in zip(segment.steps, records, strict=True):
            for role, artifact_type in step.output_types.items():
                ref = step.output(role)
                ids = all_outputs.filter(port=segment.ports[ref])["artifact_id"].unique(
                    maintain_order=True
                )
                stream = outputs.add_output(
                    record, role, ids, artifact_type, segment.persistence[ref]
                )
                self.pending.batch.streams[stream.stream_id] = ids
                counts[segment.ports[ref]] = len(ids)
                has_held = (
                    self.inputs.has_held_streams or Persistence.HELD in segment.persistence.values()
                )
                if has_held and may_create_configs(step) and stream.fate == Persistence.STORED:
                    promote.append(ids)
            if source := segment.get_source_port(step):
                record.total_count = counts[source]
                record.executed_count = new_outputs.filter(port=source)["artifact_id"].n_unique()
                record.cached_count = record.total_count - record.executed_count
                if not record.total_count:
                    outputs.finish_without_outputs(step, record, Status.SKIPPED)
        if any(map(len, promote)):
            self.pending.promoted_ids = pl.concat(map(to_id_series, promote))
        self._record_fused_inputs()
        # External files and staging can be deleted at any time, so such outputs get no step key.
        in_tables = (
            collector.reusable
            and not cached.has_external_files
            and Persistence.HELD not in segment.persistence.values()
        )
        is_complete_table = self.step.is_table_step and not head.metadata.get("uncached")
        if self.cacheable and (in_tables or is_complete_table) and not failure:
            for record, key in zip(records, self._compute_step_keys(), strict=True):
                record.cache_key = key

    def _record_fused_inputs(self) -> None:
        """Set each fused step's `inputs` to the output stream that it consumed."""
        records = dict(
            zip((step.step_id for step in self.segment.steps), self.pending.records, strict=True)
        )
        for step in self.segment.steps[1:]:
            (role,), (ref,) = step.inputs, step.wired
            records[step.step_id].inputs = {role: [records[ref.step_id].outputs[ref.role]]}
