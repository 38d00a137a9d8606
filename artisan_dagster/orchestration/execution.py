"""Runs and publishes a step inside an op. Shared by assets, ops, graphs and eager runs."""

import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dagster as dg

from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import Status, Stream
from artisan_dagster.core.redaction import redact_text, register_traceback_secrets
from artisan_dagster.execution.inputs import Streams
from artisan_dagster.execution.run import Progress, Run
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.execution.step_runner import run_step
from artisan_dagster.orchestration import metadata
from artisan_dagster.orchestration.feeds import AssetInput, plan_ingest_step
from artisan_dagster.orchestration.io_manager import ArtifactIOManager
from artisan_dagster.planning.step import OutputReference, Step, generate_id
from artisan_dagster.store.store import PendingCommit, Store

_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 2.0, 60.0


class ProgressLog:
    """Logs progress at growing time intervals, so the event count is independent of item count."""

    def __init__(self, context: dg.OpExecutionContext) -> None:
        self._context = context
        self._start_time = time.monotonic()
        self._next_report_seconds = _MIN_INTERVAL_SECONDS

    def __call__(self, progress: Progress) -> None:
        elapsed = time.monotonic() - self._start_time
        if elapsed < self._next_report_seconds or progress.done >= progress.total:
            return
        self._next_report_seconds = elapsed + min(
            max(elapsed / 2, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS
        )
        text = f"{progress.done:,} of {progress.total:,} items done"
        text += f", {progress.failed:,} failed" if progress.failed else ""
        context = self._context
        context.log.info("%s: %s", progress.step_name, text)
        for key in sorted(context.selected_asset_keys):
            # `context.log_event` would buffer the event until the step ends.
            context.instance.report_runless_asset_event(
                dg.AssetObservation(
                    key,
                    description=f"Run {context.run_id[:8]} is in progress.",
                    metadata={"progress": text},
                    partition=get_partition_key(context),
                )
            )


def get_partition_key(context: dg.OpExecutionContext) -> str | None:
    """Return the run's partition key, or None if the run or this asset is unpartitioned."""
    unpartitioned = context.has_assets_def and context.assets_def.partitions_def is None
    return context.partition_key if context.has_partition_key and not unpartitioned else None


def start_run(
    context: dg.OpExecutionContext, io_manager_key: str, pipeline: str, partition: str | None
) -> Run:
    """Return the `Run` for a step, with notices and progress forwarded to Dagster."""
    return get_io_manager(context, io_manager_key).start_run(
        run_id=context.run_id,
        pipeline=pipeline,
        partition=partition,
        on_notice=lambda level, text: context.log.log(level, redact_text(text)),
        on_progress=ProgressLog(context),
    )


def get_io_manager(context: dg.OpExecutionContext, key: str) -> ArtifactIOManager:
    manager = getattr(context.resources, key)
    if not isinstance(manager, ArtifactIOManager):
        raise InputError(
            f"The resource {key!r} must be an ArtifactIOManager, not {type(manager).__name__}."
        )
    return manager


@contextmanager
def convert_input_errors() -> Iterator[None]:
    """Convert `InputError` to a non-retryable `dagster.Failure`, and redact other exceptions.

    Dagster stores exception text verbatim, so an exception that contains a secret is replaced.
    """
    try:
        yield
    except InputError as error:
        raise dg.Failure(str(error), allow_retries=False) from None
    except Exception as error:
        register_traceback_secrets(error)
        text = "".join(traceback.format_exception(error))
        if (redacted := redact_text(text)) == text:
            raise
        raise dg.Failure(redacted) from None


def run_and_publish_step(step: Step, streams: Streams, run: Run) -> PendingCommit:
    """Run `step` and commit its result, including a failed or cancelled one.

    This is the only call of `Store.publish` under Dagster. It precedes the op's first output, so
    a downstream step never reads an uncommitted stream.
    """
    commit = run_step(step, streams, run)
    run.store.publish(commit)
    return commit


def execute_step(
    step: Step,
    values: Mapping[OutputReference, Any],
    run: Run,
    asset_inputs: Mapping[str, AssetInput] | None = None,
) -> PendingCommit:
    """Run and publish `step` on `values`. A value that is not a `Stream` is ingested first."""
    run = replace(run, attempt=generate_id())
    streams: dict[OutputReference, Stream] = {}
    with ExitStack() as stack:
        for ref in step.references:
            if isinstance(value := values[ref], Stream):
                streams[ref] = value
                continue
            run.working_root.mkdir(parents=True, exist_ok=True)
            directory = Path(stack.enter_context(TemporaryDirectory(dir=run.working_root)))
            asset_input = (asset_inputs or {}).get(ref.role) or AssetInput(ref.role)
            ingest_step, ingest_streams = plan_ingest_step(step, ref, value, asset_input, directory)
            ingested = run_and_publish_step(
                ingest_step, ingest_streams, replace(run, parent_id=run.get_record_id(step))
            )
            raise_if_step_failed(ingested, run.store)
            (streams[ref],) = ingested.record.outputs.values()
        # Publishing reads files from the temporary directories, so it precedes their removal.
        return run_and_publish_step(step, streams, run)


def is_failed_or_cancelled(commit: PendingCommit) -> bool:
    return commit.record.status in (Status.FAILED, Status.CANCELLED)


def raise_if_step_failed(commit: PendingCommit, store: Store) -> None:
    """Raise `dagster.Failure` with the failed items if the step failed or was cancelled."""
    if is_failed_or_cancelled(commit):
        record = commit.record
        cause = record.metadata.get("error", "")
        raise dg.Failure(
            f"Step {record.step_name!r} {StepResult(record, store).summary()}. {cause}".strip(),
            metadata=metadata.build_failure_metadata(store, record)
            | metadata.build_slurm_metadata(record),
        )
