"""Predicts what a step would execute, without running any creator."""

import math

import polars as pl

from artisan_dagster.cache.miss_reasons import explain_step_misses, find_previous_record
from artisan_dagster.core.records import Status, StepRecord
from artisan_dagster.execution import outputs
from artisan_dagster.execution.collector import Collector
from artisan_dagster.execution.creator import CreatorRun
from artisan_dagster.execution.curator import CuratorRun
from artisan_dagster.execution.inputs import StepInputs
from artisan_dagster.execution.run import Run
from artisan_dagster.execution.units import Units
from artisan_dagster.planning.segment import Segment, get_operation
from artisan_dagster.store.store import PendingCommit


class _DryCreatorRun(CreatorRun):
    shared_count = 0
    """The missed items that an earlier step of this dry run would have cached by now."""

    def _execute_misses(self, units: Units, misses: pl.DataFrame, collector: Collector) -> None:
        self.head.executed_count = int(misses["items"].sum())
        collector.reusable = False
        assert self.run.dry_run is not None
        earlier = self.run.dry_run.missed_unit_keys.setdefault(
            self.spec_digest, [misses["unit_key"].clear()]
        )
        if self.cacheable and not self.head.skip_cache:
            shared = misses.filter(pl.col("unit_key").is_in(pl.concat(earlier).implode()))
            self.shared_count = int(shared["items"].sum())
        earlier.append(misses["unit_key"])


def predict_segment(segment: Segment, inputs: StepInputs, run: Run, pending: PendingCommit) -> None:
    """Populate the records as a run would, with `executed_count` for the items that would run.

    The outputs of those items are unknown, so downstream steps count them as waiting: `total_count`
    includes an estimate based on the step's previous run. If a step cannot process its items one by
    one, all of them are waiting.
    """
    assert run.dry_run is not None
    pending_counts, step, head = (
        run.dry_run.pending_output_counts,
        segment.steps[0],
        pending.records[0],
    )
    operation = get_operation(step)
    waiting_count = max(
        sum(pending_counts.get((s.step_id, s.role), 0) for s in pooled)
        for pooled in (*inputs.streams.values(), inputs.implicit)
    )
    if not waiting_count and inputs.is_empty:
        return outputs.finish_without_outputs(step, head, Status.SKIPPED)
    if not waiting_count and operation.is_curator():
        return CuratorRun(segment, inputs, run, pending)()

    has_single_item_units = operation.execution.batch_size == 1 or operation.independent_items
    per_item = (
        has_single_item_units
        and len(inputs.streams) == 1
        and not (inputs.implicit or operation.has_single_unit(1))
    )
    creator = None if operation.is_curator() else _DryCreatorRun(segment, inputs, run, pending)
    if creator and not inputs.is_empty and (per_item or not waiting_count):
        creator()
        head.executed_count -= creator.shared_count
    else:
        for member, record in zip(segment.steps, pending.records, strict=True):
            for role, artifact_type in member.output_types.items():
                outputs.add_output(record, role, outputs.EMPTY_IDS, artifact_type)
        sizes = [
            sum(s.count + pending_counts.get((s.step_id, s.role), 0) for s in role_streams)
            for role_streams in inputs.streams.values()
        ]
        head.total_count, waiting_count = 0, max(*sizes, 1)
    head.total_count += waiting_count
    if creator and waiting_count and not head.metadata.get("reasons"):
        head.metadata["reasons"] = explain_step_misses(run.store, pending.records, creator.specs)
    if uncached_count := head.total_count - head.cached_count:
        before = find_previous_record(run.store, head)
        uncached_count = head.total_count if step.is_table_step else uncached_count
        for record in pending.records:
            record.status, record.cache_key = Status.SUCCEEDED, None
            for role in record.outputs:
                pending_counts[record.step_id, role] = _estimate_output_count(
                    uncached_count, before, find_previous_record(run.store, record), role
                )


def _estimate_output_count(
    item_count: int, head: StepRecord | None, producer: StepRecord | None, role: str
) -> int:
    """Scale `item_count` by the ratio of outputs to items in the previous run, or by 1 without one."""
    if head is None or producer is None or role not in producer.outputs or not head.total_count:
        return item_count
    return max(math.ceil(item_count * producer.outputs[role].count / head.total_count), 1)
