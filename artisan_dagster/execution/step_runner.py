"""`run_step`: the single entry point for running a step, from a script or from Dagster."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from artisan_dagster.artifacts import recent_shards
from artisan_dagster.core import identity
from artisan_dagster.core.errors import ArtisanError, InputError, StepError, StoreError
from artisan_dagster.core.records import Status, StepRecord
from artisan_dagster.execution import outputs
from artisan_dagster.execution.creator import CreatorRun
from artisan_dagster.execution.curator import CuratorRun
from artisan_dagster.execution.dry_run import predict_segment
from artisan_dagster.execution.inputs import StepInputs, Streams
from artisan_dagster.execution.run import Run
from artisan_dagster.operations.settings import CachePolicy
from artisan_dagster.operations.table_operation import ROW_COUNTS_KEY
from artisan_dagster.planning.segment import Segment, build_segments, get_operation
from artisan_dagster.planning.step import OutputReference, Step
from artisan_dagster.store.store import PendingCommit


def run_step(step: Step, streams: Streams, run: Run) -> PendingCommit:
    """Run a step on the streams of its `references`, and return what `Store.publish` commits.

    Item failures and a StepError are recorded in the result. Invalid input raises InputError, and
    nothing is stored for it. On any other exception, KeyboardInterrupt included, the workers are
    killed and their finished units are committed.
    """
    if step.inner:
        return _run_collapsed(step, streams, run)
    return _run_segment(Segment.from_step(step), streams, run)


@contextmanager
def _prefix_input_errors(step: Step) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"Step {step.name!r}: {error}",)
        raise


def _run_segment(segment: Segment, streams: Streams, run: Run) -> PendingCommit:
    step, pending = (
        segment.steps[0],
        PendingCommit([run.create_record(step) for step in segment.steps]),
    )
    try:
        with _prefix_input_errors(step):
            bound = replace(segment, steps=tuple(map(run.bind_step, segment.steps)))
            _populate_records(bound, streams, run, pending)
    except BaseException as error:
        for lease in pending.leases:
            lease.release()
        if not isinstance(error, StoreError):
            with suppress(ArtisanError):  # The next run recovers any remaining staged results.
                run.store.recover_staged_results()
        raise
    for record in pending.records:
        outputs.finish_record(record)
    return pending


def _populate_records(segment: Segment, streams: Streams, run: Run, pending: PendingCommit) -> None:
    (step, record), *fused = pairs = list(zip(segment.steps, pending.records, strict=True))
    if run.cancelled.is_set():
        for pair in pairs:
            outputs.finish_without_outputs(*pair, Status.CANCELLED)
        return
    inputs = StepInputs(step, streams, run)
    record.inputs, record.implicit_inputs = inputs.streams, inputs.implicit
    try:
        if run.dry_run:
            predict_segment(segment, inputs, run, pending)
        elif inputs.is_empty:
            outputs.finish_without_outputs(step, record, Status.SKIPPED)
        else:
            run_class = CuratorRun if get_operation(step).is_curator() else CreatorRun
            run_class(segment, inputs, run, pending)()
    except StepError as error:
        cause = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
        outputs.finish_with_error(step, record, pending.batch, str(error), cause)
    for fused_step, fused_record in fused:
        if fused_record.outputs.keys() != fused_step.output_types.keys() or not record.total_count:
            outputs.finish_without_outputs(fused_step, fused_record, Status.SKIPPED)
    if record.status in (Status.FAILED, Status.CANCELLED, Status.SKIPPED):
        pending.batch.records += inputs.files.values()
    pending.batch.streams |= inputs.unstored
    pending.batch.file_hashes |= inputs.hasher.new_hashes


@recent_shards.enable_cache()
def _run_collapsed(step: Step, streams: Streams, run: Run) -> PendingCommit:
    """Run a composite segment by segment, publishing each so that the next can read its outputs."""
    for member in step.inner:  # Report a later step's missing endpoint before any step runs.
        with _prefix_input_errors(member):
            run.bind_step(member)
    record = run.create_record(step)
    wired = {
        role: [s for s in sources if isinstance(s, OutputReference)]
        for role, sources in step.inputs.items()
    }
    record.inputs = {role: [streams[ref] for ref in refs] for role, refs in wired.items()}
    record.implicit_inputs = [streams[ref] for ref in step.implicit]
    pending = PendingCommit([record], leases=[run.store.acquire_lease([run.run_id])])
    inner_run, known_streams = replace(run, parent_id=record.step_id), dict(streams)
    heads: list[StepRecord] = []
    inner: list[StepRecord] = []
    try:
        # A reused failure applies to an entire unit, so that policy disables fusion.
        segments = build_segments(step, fuse=run.cache_policy != CachePolicy.STEP_COMPLETED)
        for index, segment in enumerate(segments, 1):
            upcoming = tuple(later.steps[0] for later in segments[index:])
            segment_commit = _run_segment(
                segment, known_streams, replace(inner_run, upcoming_steps=upcoming)
            )
            run.store.publish(segment_commit)
            inner += segment_commit.records
            heads += (
                [] if get_operation(segment.steps[0]).is_curator() else segment_commit.records[:1]
            )
            for member, inner_record in zip(segment.steps, segment_commit.records, strict=True):
                known_streams |= {
                    member.output(role): stream for role, stream in inner_record.outputs.items()
                }
            failed_steps = [
                s
                for s, r in zip(segment.steps, segment_commit.records, strict=True)
                if r.failed_count
            ]
            if any(map(run.fails_fast, failed_steps)) and run.fails_fast(step):
                break
    except BaseException:
        pending.leases[0].remove()
        raise
    _aggregate_inner_records(step, record, heads, inner)
    statuses = {inner_record.status for inner_record in inner}
    if Status.CANCELLED in statuses:
        outputs.finish_without_outputs(step, record, Status.CANCELLED)
    elif record.failed_count and run.fails_fast(step):
        outputs.finish_without_outputs(step, record, Status.FAILED)
    elif statuses == {Status.SKIPPED}:
        outputs.finish_without_outputs(step, record, Status.SKIPPED)
    else:
        record.outputs = {role: known_streams[ref] for role, ref in step.exports.items()}
        if record.failed_count:
            is_partial = (
                any(stream.count for stream in record.outputs.values())
                or Status.FAILED not in statuses
            )
            record.status = Status.PARTIAL if is_partial else Status.FAILED
        outputs.finish_record(record)
    return pending


def _aggregate_inner_records(
    step: Step, record: StepRecord, heads: list[StepRecord], inner: list[StepRecord]
) -> None:
    """Aggregate `inner` into `record`. An item counts once per segment of creators that it enters."""
    for count in ("total_count", "executed_count", "cached_count"):
        setattr(
            record, count, sum(getattr(inner_record, count) for inner_record in heads or inner[-1:])
        )
    record.failed_count = sum(inner_record.failed_count for inner_record in inner)
    record.total_count = max(record.total_count, record.failed_count)
    record.code_version = identity.compute_digest(
        "composite", [inner_record.code_version for inner_record in inner]
    )
    summary_fields = (
        "step_id",
        "step_name",
        "operation",
        "status",
        "total_count",
        "executed_count",
        "cached_count",
        "failed_count",
    )
    record.metadata["inner_steps"] = [
        {name: getattr(inner_record, name) for name in summary_fields}
        | {
            name: inner_record.metadata[name]
            for name in inner_record.metadata.keys() & {ROW_COUNTS_KEY}
        }
        for inner_record in inner
    ]
    reasons = [
        reason if reason.startswith(f"{step.key}.") else f"{inner_record.step_name}: {reason}"
        for inner_record in inner
        for reason in inner_record.metadata.get("reasons", ())
    ]
    for inner_record in inner:
        for name, rows in inner_record.metadata.get("slurm", {}).items():
            record.metadata.setdefault("slurm", {}).setdefault(name, []).extend(rows)
    errors = [
        inner_record.metadata["error"] for inner_record in inner if "error" in inner_record.metadata
    ]
    record.metadata |= ({"reasons": reasons} if reasons else {}) | (
        {"error": errors[0]} if errors else {}
    )
