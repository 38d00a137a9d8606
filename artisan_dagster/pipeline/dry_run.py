"""`plan`: what a run would recompute, and why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from artisan_dagster.execution.run import DryRunState, Run, generate_run_id
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.llm.endpoints import EndpointsArgument, read_endpoints
from artisan_dagster.operations.settings import CachePolicy, parse_enum
from artisan_dagster.pipeline.manager import PipelineManager
from artisan_dagster.store.dry_run_store import DryRunStore
from artisan_dagster.store.layout import StrPath


@dataclass(frozen=True)
class StepPlan:
    """The predicted item counts of one step.

    `waiting` is an estimate of the items whose inputs have not been computed; they may turn out to
    be cached. A curator is never cached and runs no worker, so its `cached` and `will_run` are 0.
    """

    step_number: int
    step_name: str
    operation: str
    total: int
    cached: int
    will_run: int
    waiting: int
    reasons: tuple[str, ...]
    error: str | None = None


def plan(
    pipeline: Callable[[PipelineManager], Any],
    delta_root: StrPath,
    *,
    name: str | None = None,
    staging_root: StrPath | None = None,
    cache_policy: CachePolicy | str = CachePolicy.ALL_SUCCEEDED,
    skip_cache: bool = False,
    endpoints: EndpointsArgument = None,
) -> list[StepPlan]:
    """Report, for each step of a pipeline function, the cached items and the reasons for misses.

    No creator runs and nothing is written. Curators whose inputs are all known run in memory.
    `name` is the pipeline's name, by default the function's. Reasons are relative to its last run.

    Example:
        for step in plan(screen, "runs/delta"):
            print(step.step_name, step.cached, step.will_run, step.reasons)
    """
    name = name or getattr(pipeline, "__name__", "pipeline")
    forecast = DryRunState()
    run = Run(
        store=DryRunStore(delta_root, staging_root=staging_root),
        run_id=generate_run_id(name),
        pipeline=name,
        cache_policy=parse_enum(CachePolicy, cache_policy, "cache_policy"),
        skip_cache=skip_cache,
        endpoints=read_endpoints(endpoints),
        dry_run=forecast,
    )
    with PipelineManager(run) as manager:
        pipeline(manager)
    return [_build_step_plan(result, forecast) for result in manager]


def _build_step_plan(result: StepResult, state: DryRunState) -> StepPlan:
    outputs = result.record.outputs.values()
    has_unknown_outputs = any(
        (stream.step_id, stream.role) in state.pending_output_counts for stream in outputs
    )
    remaining_count = result.total_count - result.cached_count - result.executed_count
    return StepPlan(
        step_number=result.step_number,
        step_name=result.step_name,
        operation=result.record.operation,
        total=result.total_count,
        cached=result.cached_count,
        will_run=result.executed_count,
        waiting=remaining_count
        if has_unknown_outputs or (result.record.recipe and result.success)
        else 0,
        reasons=tuple(result.reasons),
        error=result.metadata.get("error"),
    )
