"""When a Slurm task is retried, with which units and with which limits.

`diagnose_task` finds why a task ended early, `_increase_limits` doubles the limit that it exceeded,
and `RetryPolicy.decide_retry` selects the units. The coordinator submits them as a new array.
"""

import math
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from artisan_dagster.backends.slurm.arrays import UNKNOWN, Chunk
from artisan_dagster.backends.slurm.launcher import Launcher
from artisan_dagster.backends.slurm.resource_request import ResourceRequest
from artisan_dagster.core.records import UnitResult
from artisan_dagster.operations.settings import ResourceConfig
from artisan_dagster.operations.slurm_notation import parse_time_limit
from artisan_dagster.worker.log_capture import read_log_tail


class Cause(StrEnum):
    """A retryable reason for a task's early end."""

    MEMORY = "ran out of memory"
    TIME = "reached its time limit"
    LOST = "was lost"


# Slurm also writes the cause to the task's log, which remains after the job record is purged.
_CAUSE_PATTERNS = {
    Cause.MEMORY: re.compile(r"^OUT_OF_MEMORY|error: .*(oom[-_]kill|[Ee]xceeded .*memory limit)"),
    Cause.TIME: re.compile(r"^TIMEOUT|\*\*\* .* DUE TO TIME LIMIT"),
    Cause.LOST: re.compile(
        r"^(PREEMPTED|NODE_FAIL|BOOT_FAIL)|\*\*\* .* DUE TO (PREEMPT|NODE FAIL)"
    ),
}
_KILLED_PATTERN = re.compile(
    r"died: (Killed|Terminated)|exited with code (137|143)|SIG(KILL|TERM)|^MemoryError"
)
_GROWTH_FACTOR, _DEFAULT_CAP_FACTOR = 2, 4
_SHORT_WAIT_SECONDS = 1.0


def diagnose_task(chunk: Chunk) -> Cause | None:
    """Return why the task ended early, or None if the reason is not retryable."""
    evidence = f"{chunk.state}\n{read_log_tail(chunk.files.log)}"
    for cause, pattern in _CAUSE_PATTERNS.items():
        if pattern.search(evidence):
            return cause
    if chunk.files.killed_marker.exists() and chunk.state != "CANCELLED":
        return Cause.MEMORY
    # A task that was cancelled while pending is also UNKNOWN, but it has no log.
    vanished = chunk.state == UNKNOWN and chunk.files.log.exists()
    # Treat unexplained failures of reattached arrays as LOST: they predate this run.
    return Cause.LOST if chunk.array.reattached or vanished else None


def _increase_limits(
    request: ResourceRequest, cause: Cause | None, resources: ResourceConfig, max_minutes: float
) -> ResourceRequest:
    """Double the exceeded limit, up to its cap. `max_minutes` is the partition's time limit."""
    if cause == Cause.MEMORY:
        cap_gb = resources.max_memory_gb or resources.memory_gb * _DEFAULT_CAP_FACTOR
        return replace(request, memory_mb=_grow_limit(request.memory_mb, math.ceil(cap_gb * 1024)))
    if cause == Cause.TIME:
        limit = resources.max_time_limit
        cap = (
            parse_time_limit(limit)
            if limit
            else parse_time_limit(resources.time_limit) * _DEFAULT_CAP_FACTOR
        )
        return replace(request, minutes=_grow_limit(request.minutes, int(min(cap, max_minutes))))
    return request


def _grow_limit(value: int, cap: int) -> int:
    return max(min(value * _GROWTH_FACTOR, cap), value)


def was_killed(result: UnitResult) -> bool:
    """Return whether the scheduler may have caused a failure, as by killing the unit's tool."""
    return any(_KILLED_PATTERN.search(failure.error) for failure in result.failures)


@dataclass
class RetryDecision:
    """Resubmit `retry_positions` with `request`, and fail `failed_positions` with `error`."""

    request: ResourceRequest
    error: str = ""
    retry_positions: list[int] = field(default_factory=list)
    failed_positions: list[int] = field(default_factory=list)
    final_results: list[UnitResult] = field(default_factory=list)


class RetryPolicy:
    """Counts each unit's failures, and decides what to retry when a task ends."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.execution = launcher, launcher.job.execution
        self._failure_counts: Counter[int] = Counter()

    def get_failure_count(self, index: int) -> int:
        return self._failure_counts[index]

    def may_retry(self, result: UnitResult) -> bool:
        return self._failure_counts[result.index] < self.execution.retries

    def should_hold(self, chunk: Chunk, result: UnitResult) -> bool:
        """Return whether `result` must wait for `decide_retry`, because its unit may be retried."""
        # Only a cacheable result of an earlier run is valid for this one.
        if chunk.array.reattached:
            return bool(result.failures) or result.key is None
        return bool(result.failures) and (was_killed(result) or self.may_retry(result))

    def can_decide(self, chunk: Chunk) -> bool:
        """Return whether the task's state and results are complete enough for `decide_retry`."""
        if chunk.is_complete:
            return chunk.state is not None or not any(map(was_killed, chunk.held_results.values()))
        if chunk.state is None:
            return False
        timeout = self.launcher.config.result_wait_seconds
        expects_all_results = chunk.state in ("COMPLETED", UNKNOWN) and not chunk.array.reattached
        if not expects_all_results or (chunk.state == UNKNOWN and "*** " in chunk.read_log()):
            timeout = min(timeout, _SHORT_WAIT_SECONDS)
        return time.monotonic() - chunk.ended_at >= timeout

    def decide_retry(self, chunk: Chunk) -> RetryDecision:
        launcher = self.launcher
        previous = chunk.array.manifest.request
        pending_positions = chunk.pending_positions
        cause = diagnose_task(chunk) if chunk.state else None
        request = _increase_limits(previous, cause, launcher.resources, launcher.max_minutes)
        if chunk.array.reattached:
            return self._decide_reattached_retry(chunk, cause, request)
        capped = cause in (Cause.MEMORY, Cause.TIME) and request == previous
        progressed = chunk.read_count > len(chunk.held_results)
        strikes = 0 if progressed or not cause else previous.strikes + (request == previous)
        exhausted = strikes > self.execution.max_resubmits
        decision = RetryDecision(replace(request, strikes=strikes))
        if chunk.state and (pending_positions or cause):
            decision.error = self._format_error(chunk, cause, capped, exhausted)
        for position, result in chunk.held_results.items():
            if cause and was_killed(result) and not (capped or exhausted):
                decision.retry_positions.append(position)
            elif self.may_retry(result):
                self._failure_counts[result.index] += 1
                decision.retry_positions.append(position)
            else:
                decision.final_results.append(result)
        if cause is None or exhausted:
            decision.failed_positions = pending_positions
        elif not capped or chunk.read_count:
            decision.retry_positions += pending_positions
        elif launcher.job.queue.call_size > 1 and not previous.alone and len(pending_positions) > 1:
            decision.retry_positions = pending_positions
            decision.request = replace(decision.request, alone=True)
        else:  # The first unit exceeded the cap by itself.
            decision.failed_positions = pending_positions[:1]
            decision.retry_positions = pending_positions[1:]
        return decision

    def _decide_reattached_retry(
        self, chunk: Chunk, cause: Cause | None, increased: ResourceRequest
    ) -> RetryDecision:
        """Retry all unfinished units of an earlier run, with this run's limits unless exceeded."""
        request = ResourceRequest.from_resources(self.launcher.resources)
        if cause == Cause.MEMORY:
            request = replace(request, memory_mb=max(request.memory_mb, increased.memory_mb))
        if cause == Cause.TIME:
            request = replace(request, minutes=max(request.minutes, increased.minutes))
        replaced = chunk.array.withdrawn and not chunk.files.log.exists()
        error = (
            self._format_error(chunk, cause, False, False)
            if chunk.pending_positions and not replaced
            else ""
        )
        return RetryDecision(
            request, error, retry_positions=[*chunk.held_results, *chunk.pending_positions]
        )

    def _format_error(
        self, chunk: Chunk, cause: Cause | None, capped: bool, exhausted: bool
    ) -> str:
        request, job = chunk.array.manifest.request, f"Slurm job {chunk.job_id}"
        if cause is None:
            if chunk.files.error.exists():
                return f"{job} failed. {chunk.files.error.read_text()}"
            if chunk.state == UNKNOWN:
                return f"{job} left the queue without starting. It may have been cancelled."
            if chunk.state != "COMPLETED":
                return f"{job} ended as {chunk.state} before it finished this unit."
            return (
                f"{job} completed, but its result had not appeared in {chunk.array.path.parent} "
                f"after {self.launcher.config.result_wait_seconds:g} s (result_wait_seconds)."
            )
        text, setting = {
            Cause.MEMORY: (
                f"{cause}, or got SIGKILL, at {request.memory_mb:,} MB",
                "max_memory_gb",
            ),
            Cause.TIME: (f"{cause} of {request.minutes:,} min", "max_time_limit"),
            Cause.LOST: (f"{cause} ({chunk.state})", ""),
        }[cause]
        text += f", which is the cap (resources.{setting})" if capped else ""
        if exhausted:
            count = request.strikes + 1
            text += f". {count} consecutive tasks finished no unit (execution.max_resubmits)"
        return f"{job} {text}."
