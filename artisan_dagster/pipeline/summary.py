"""A pipeline's configuration, and the summary of its run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from artisan_dagster.core.records import Status
from artisan_dagster.execution.run import Run
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.operations.settings import Backend, CachePolicy, FailurePolicy


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """The settings that a pipeline was created with."""

    name: str
    pipeline_run_id: str
    delta_root: Path
    staging_root: Path
    working_root: Path
    files_root: Path
    failure_policy: FailurePolicy
    cache_policy: CachePolicy
    backend: Backend
    preserve_staging: bool
    preserve_working: bool
    skip_cache: bool

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(
            name=run.pipeline,
            pipeline_run_id=run.run_id,
            delta_root=run.store.root,
            staging_root=run.store.staging,
            working_root=run.working_root,
            files_root=run.store.files_root,
            failure_policy=run.failure_policy,
            cache_policy=run.cache_policy,
            backend=run.backend,
            preserve_staging=run.preserve_staging,
            preserve_working=run.preserve_working,
            skip_cache=run.skip_cache,
        )


def summarize_run(run: Run, status: Status, results: Sequence[StepResult]) -> dict[str, Any]:
    """Build the summary that `PipelineManager.finalize` returns."""
    steps = [
        {
            "step_number": result.step_number,
            "name": result.step_name,
            "status": result.status.value,
            "success": result.success,
            "total": result.total_count,
            "succeeded": result.succeeded_count,
            "failed": result.failed_count,
            "executed": result.executed_count,
            "cached": result.cached_count,
            "reasons": result.reasons,
            "duration_seconds": result.duration_seconds,
        }
        for result in results
    ]
    return {
        "pipeline_name": run.pipeline,
        "pipeline_run_id": run.run_id,
        "total_steps": len(steps),
        "overall_success": status == Status.SUCCEEDED,
        "cancelled": status == Status.CANCELLED,
        "steps": steps,
    }
