"""Runs a chunk of units, and appends each one's result to a result log."""

import errno
import math
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from artisan_dagster.core.errors import ArtisanError
from artisan_dagster.core.records import CHUNK_BYTES, Failure, Persistence, UnitResult
from artisan_dagster.core.redaction import (
    redact_text,
    register_secrets,
    register_traceback_secrets,
)
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.table_operation import get_scheduling
from artisan_dagster.worker.invoker import CallOutputs, OperationInvoker
from artisan_dagster.worker.isolation import UnitIsolation
from artisan_dagster.worker.log_capture import LogCapture, OutputCapture
from artisan_dagster.worker.operation_loader import OperationLoader
from artisan_dagster.worker.result_log import append_result
from artisan_dagster.worker.task import (
    Task,
    Unit,
    compute_code_digest,
    get_file_state,
    inspect_operation,
)


def describe_error(error: BaseException) -> tuple[str, str]:
    """Return the redacted message and traceback of `error`."""
    register_traceback_secrets(error)
    message = str(error) if isinstance(error, ArtisanError) else f"{type(error).__name__}: {error}"
    return _sanitize_text(message), _sanitize_text("".join(traceback.format_exception(error)))


def _sanitize_text(text: str) -> str:
    return redact_text(text).encode(errors="backslashreplace").decode()


def get_next_batch(units: Sequence[Unit], size: int) -> Sequence[Unit]:
    """Return the leading `units` that share one call: at most `size`, or one after a crash."""
    batch = units[:size]
    return batch[:1] if size > 1 and any(unit.run_alone for unit in batch) else batch


class Runner:
    """A task that is loaded in this process. It creates sandboxes below `sandbox_root`."""

    item_errors: tuple[type[BaseException], ...] = (BaseException,)
    """The errors that fail only one unit. Workers get no Ctrl-C, so KeyboardInterrupt is one."""

    def __init__(
        self, task: Task, sandbox_root: Path, log_path: Path, loader: OperationLoader | None = None
    ) -> None:
        """A process that loads several tasks must pass the same `loader` for each."""
        self.task, self._loader = task, loader or OperationLoader()
        self.capture, operations = self._load_task(log_path)
        register_secrets(*operations)
        self.head, *self.followers = (
            OperationInvoker(task, stage, operation, sandbox_root.resolve(), log_path)
            for stage, operation in zip(task.stages, operations, strict=True)
        )
        pairs = zip(task.stages, operations, strict=True)
        self.has_matching_code = all(
            compute_code_digest(operation) == stage.code_digest for stage, operation in pairs
        )
        """Whether the loaded code matches the cache keys' digest. If not, nothing is cached."""
        # Thread-safe built-in operations share their process and modify none of its state.
        isolated = not all(get_scheduling(operation).thread_safe for operation in operations)
        code = list(map(inspect_operation, operations)) if isolated else []
        self._isolation = UnitIsolation(task, code) if isolated else None
        # Items that share a call would share one random stream.
        is_random = isolated and code[0].generators
        self.batch_size = 1 if is_random else operations[0].get_shared_call_size()
        self.capture.drain_output()

    def _load_task(self, log_path: Path) -> tuple[LogCapture, Sequence[OperationDefinition]]:
        """Configure this process for the task, redirect its output, and load the operations."""
        self.task.configure_process()
        return OutputCapture(log_path), self._loader.load_operations(self.task.code)

    def _create_failure(self, unit: Unit, step_id: str, error: BaseException) -> Failure:
        return unit.create_failure(step_id, *describe_error(error), self.capture.drain_output())

    def run_chunk(
        self, units: Sequence[Unit], result_log: Path, max_seconds: float, stop_at_failure: bool
    ) -> None:
        """Like `stream_results`, for a worker: it only writes the log, and retains no result."""
        deque(self.stream_results(units, result_log, max_seconds, stop_at_failure), maxlen=0)

    def stream_results(
        self, units: Sequence[Unit], result_log: Path, max_seconds: float, stop_at_failure: bool
    ) -> Iterator[UnitResult]:
        """Run `units` in order, and yield each result after appending it to `result_log`.

        If `max_seconds` is finite, stop after that time or once the log exceeds `CHUNK_BYTES`.
        The caller queues the remaining units again.
        """
        deadline, size = time.monotonic() + max_seconds, self.batch_size
        max_bytes = math.inf if max_seconds == math.inf else CHUNK_BYTES
        index = written_bytes = 0
        with (
            self._isolation.preserve_state() if self._isolation else nullcontext(),
            open(result_log, "ab", buffering=0) as file,
        ):
            while index < len(units):
                results: Iterable[UnitResult] = (
                    (self._run_unit(units[index]),)
                    if size == 1
                    else self._run_batch(get_next_batch(units[index : index + size], size))
                )
                for result in results:
                    index += 1
                    written_bytes += append_result(file, result)
                    yield result
                    if result.failures and stop_at_failure:
                        return
                if time.monotonic() > deadline or written_bytes > max_bytes:
                    return

    def _run_batch(self, batch: Sequence[Unit]) -> Iterator[UnitResult]:
        started_at = time.time()
        can_share = len(batch) > 1 and not self.task.find_modified_tool()
        unit_outputs = self._run_shared_call(batch) if can_share else None
        seconds_per_unit = (time.time() - started_at) / len(batch) if unit_outputs else 0.0
        for index, unit in enumerate(batch):
            result = self._run_unit(unit, unit_outputs[index] if unit_outputs else None)
            result.seconds += seconds_per_unit
            yield result

    def _run_unit(self, unit: Unit, batch_outputs: CallOutputs | None = None) -> UnitResult:
        started_at, task = time.time(), self.task
        result = UnitResult(unit.index, None, task.spec_digest, self.head.stage.step_id, [], [], [])
        if not (edited := task.tools and task.find_modified_tool()):
            self._run_stage(self.head, unit, result, batch_outputs)
            if self.followers:
                self._run_fused_stages(result, unit.attempt)
        if task.tools and (edited := edited or task.find_modified_tool()):
            error = f"The tool's file {edited} changed while the step ran. Run the step again."
            result = unit.create_failed_result(task.spec_digest, result.step_id, error, result.log)
        changed = task.watched_files and any(
            get_file_state(p) != old for p, old in task.watched_files.items()
        )
        result.key = unit.key if task.cacheable and self.has_matching_code and not changed else None
        result.finished_at = time.time()
        result.seconds = result.finished_at - started_at
        return result

    def _run_shared_call(self, batch: Sequence[Unit]) -> list[CallOutputs] | None:
        """Run independent items in one call, and split its outputs by unit.

        Return None if the call fails or an output does not descend from exactly one unit. Each
        unit then runs separately, so that batching has no effect on any result.
        """
        merged = Unit(
            0,
            "",
            {role: [unit.inputs[role][0] for unit in batch] for role in batch[0].inputs},
            {parent: children for unit in batch for parent, children in unit.associated.items()},
            [record for unit in batch for record in unit.referenced],
        )
        try:
            outputs = self._invoke_operation(self.head, merged)
        except self.item_errors:
            self.capture.drain_output()
            return None
        unit_outputs = [CallOutputs({}, {}, outputs.metadata) for _ in batch]
        for role, records in outputs.records.items():
            for record in records:
                group_index = outputs.group_indexes.get(record.artifact_id)
                if group_index is None:
                    return None
                unit_outputs[group_index].records.setdefault(role, []).append(record)
        required = {role for role, spec in self.head.rules.specs.items() if spec.required}
        is_complete = all(required <= split.records.keys() for split in unit_outputs)
        return unit_outputs if is_complete else None

    def _invoke_operation(self, invoker: OperationInvoker, unit: Unit) -> CallOutputs:
        if self._isolation:
            self._isolation.prepare_unit(invoker.stage, unit)
        return invoker(unit)

    def _run_stage(
        self,
        invoker: OperationInvoker,
        unit: Unit,
        result: UnitResult,
        batch_outputs: CallOutputs | None = None,
    ) -> None:
        stage = invoker.stage
        try:
            outputs = batch_outputs or self._invoke_operation(invoker, unit)
        except self.item_errors as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # A full disk fails the step, not the item.
            result.failures.append(self._create_failure(unit, stage.step_id, error))
            return
        result.log += self.capture.drain_output()
        result.metadata = outputs.metadata or result.metadata
        for role, records in outputs.records.items():
            for record in records if stage.persistence[role] else ():
                record.fate = stage.persistence[role]
            result.ports += [stage.ports[role]] * len(records)
            result.records += records

    def _run_fused_stages(self, result: UnitResult, attempt: int) -> None:
        """Run the fused stages on each new item, in this process."""
        for invoker in self.followers:
            outputs = zip(result.ports, result.records, strict=True)
            items = [record for port, record in outputs if port == invoker.stage.source]
            for record in items:
                unit = Unit(0, "", {invoker.stage.role: [record]}, attempt=attempt)
                self._run_stage(invoker, unit, result)
        retained_paths = {
            record.path for record in result.records if record.fate != Persistence.DISCARDED
        }
        for record in result.records:
            if record.fate == Persistence.DISCARDED:
                if record.staged and record.path not in retained_paths:
                    Path(record.path or "").unlink(missing_ok=True)
                record.content = record.path = None
