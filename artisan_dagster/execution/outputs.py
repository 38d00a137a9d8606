"""Sets the outputs and the final status of a step's record."""

from datetime import UTC, datetime

import polars as pl

from artisan_dagster.core.records import (
    Failure,
    Persistence,
    Status,
    StepRecord,
    Stream,
    UnitResult,
)
from artisan_dagster.core.redaction import redact_step_record, redact_text
from artisan_dagster.planning.step import Step
from artisan_dagster.store import frames
from artisan_dagster.store.commit_batch import CommitBatch

EMPTY_IDS = frames.to_id_series([])


def add_output(
    record: StepRecord,
    role: str,
    ids: pl.Series,
    artifact_type: str,
    persistence: Persistence = Persistence.STORED,
    *,
    made: bool = True,
) -> Stream:
    stream = record.outputs[role] = Stream(
        frames.compute_stream_id(ids), len(ids), artifact_type,
        record.step_id, record.step_key, record.step_name,
        record.step_number, role, made, persistence,
    )  # fmt: skip
    return stream


def finish_record(record: StepRecord) -> None:
    """Set `finished_at`, and derive the status from the counts if it is still SUCCEEDED.

    Every record passes through here before it is stored or displayed, so secrets are redacted here.
    """
    redacted = redact_step_record(record)
    record.key_parts, record.metadata = redacted.key_parts, redacted.metadata
    if record.status == Status.SUCCEEDED and record.failed_count:
        record.status = (
            Status.FAILED if record.failed_count >= record.total_count else Status.PARTIAL
        )
    record.finished_at = datetime.now(UTC)


def finish_without_outputs(step: Step, record: StepRecord, status: Status) -> None:
    """Finish a record with empty outputs, for a skipped, cancelled or failed step."""
    record.status, record.cache_key = status, None
    if status == Status.SKIPPED:
        record.metadata |= {"skipped": True, "skip_reason": "empty_inputs"}
    elif status == Status.CANCELLED:
        record.metadata["cancelled"] = True
    for role, artifact_type in step.output_types.items():
        add_output(record, role, EMPTY_IDS, artifact_type)
    finish_record(record)


def finish_with_error(
    step: Step, record: StepRecord, batch: CommitBatch, error: str, traceback: str = ""
) -> None:
    """Finish a record with a step-level error, which is not attributable to an item."""
    error, traceback = redact_text(error), redact_text(traceback)
    failure = Failure("(whole step)", error, traceback, step_id=record.step_id)
    batch.results.append(UnitResult(0, None, record.recipe, record.step_id, [], [], [failure]))
    record.metadata["error"] = error
    record.total_count = max(record.total_count, 1)
    record.failed_count = max(record.total_count - record.cached_count, 1)
    finish_without_outputs(step, record, Status.FAILED)
