"""The state and defaults that the steps of one run share."""

import os
import re
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from artisan_dagster.core import identity
from artisan_dagster.core.records import StepRecord
from artisan_dagster.core.redaction import register_secrets
from artisan_dagster.operations.params import get_param_values, to_display_json
from artisan_dagster.operations.settings import Backend, CachePolicy, FailurePolicy
from artisan_dagster.operations.table_operation import RunEnvironment, TableOperation
from artisan_dagster.planning.step import Step
from artisan_dagster.store.store import Store

if TYPE_CHECKING:
    from artisan_dagster.backends.slurm.config import SlurmConfig
    from artisan_dagster.llm.endpoints import Endpoints


@dataclass(frozen=True)
class Progress:
    """A step's progress, in items. `total` excludes cached items."""

    step_name: str
    done: int
    failed: int
    total: int


@dataclass(frozen=True)
class DryRunState:
    """The state of a dry run.

    `pending_output_counts` estimates, by step id and role, how many outputs do not exist yet.
    `missed_unit_keys` has the keys of the units that would run, by `spec_digest`.
    """

    pending_output_counts: dict[tuple[str, str], int] = field(default_factory=dict)
    missed_unit_keys: dict[str, list[pl.Series]] = field(default_factory=dict)


def generate_run_id(pipeline: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", pipeline)
    return f"{name}_{datetime.now(UTC):%Y%m%d_%H%M%S}_{os.urandom(4).hex()}"


@dataclass(frozen=True, kw_only=True)
class Run:
    """The store, the names that steps are recorded under, and the defaults that they inherit.

    A plan that runs more than once, as Dagster's does, sets a unique `attempt` each time, so that
    its steps get new records. Setting `cancelled` stops the workers.
    """

    store: Store
    run_id: str
    pipeline: str
    partition: str | None = None
    orchestrator: str = "script"
    attempt: str | None = None
    parent_id: str | None = None
    working_root: Path = field(default_factory=lambda: Path(tempfile.gettempdir()))
    backend: Backend = Backend.LOCAL
    failure_policy: FailurePolicy = FailurePolicy.CONTINUE
    cache_policy: CachePolicy = CachePolicy.ALL_SUCCEEDED
    skip_cache: bool = False
    preserve_staging: bool = False
    preserve_working: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[Progress], None] | None = None
    on_notice: Callable[[int, str], None] | None = None
    """Receives a logging level and a message about a step's Slurm jobs, instead of the logger."""
    slurm: SlurmConfig | None = None
    endpoints: Endpoints = field(default_factory=dict)
    dry_run: DryRunState | None = None
    upcoming_steps: tuple[Step, ...] = ()
    """The later steps of a collapsed composite. If a step has misses, they probably do too."""

    def get_record_id(self, step: Step) -> str:
        return (
            identity.compute_digest("step", step.step_id, self.attempt)
            if self.attempt
            else step.step_id
        )

    def fails_fast(self, step: Step) -> bool:
        policy = step.failure_policy or self.failure_policy
        return policy == FailurePolicy.FAIL_FAST or step.is_table_step

    def bind_step(self, step: Step) -> Step:
        """Return `step` with its table operation, if it has one, bound to this run."""
        if not isinstance(step.operation, TableOperation):
            return step
        environment = RunEnvironment(
            delta_root=self.store.root,
            skip_cache=self.skip_cache or step.skip_cache,
            dry_run=self.dry_run is not None,
            step_id=self.get_record_id(step),
            step_name=step.name,
            endpoints=self.endpoints,
        )
        operation, backend = step.operation.bind_run(environment), step.backend
        if (
            backend or self.backend
        ) == Backend.SLURM and operation.get_scheduling().needs_secret_variable:
            backend = Backend.LOCAL
        return replace(step, operation=operation, backend=backend)

    def create_record(self, step: Step) -> StepRecord:
        """Create the record that the step runner populates, and register the step's secrets."""
        now, endpoints = datetime.now(UTC), self.endpoints.values()
        api_keys = [os.environ.get(endpoint.api_key_env or "") for endpoint in endpoints]
        register_secrets(step.operation, self.slurm, self.endpoints, {"api_keys": api_keys})
        return StepRecord(
            step_id=self.get_record_id(step),
            run_id=self.run_id,
            pipeline=self.pipeline,
            partition=self.partition,
            orchestrator=self.orchestrator,
            parent_id=self.parent_id,
            step_number=step.number,
            step_name=step.name,
            step_key=step.key,
            operation=step.operation.name,
            skip_cache=self.skip_cache or step.skip_cache,
            started_at=now,
            finished_at=now,
            params=to_display_json(get_param_values(step.operation)),
        )
