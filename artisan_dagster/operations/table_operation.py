"""`TableOperation`: the one interface by which row steps plug into the step runner and the store."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.operations.operation import OperationDefinition

if TYPE_CHECKING:
    from artisan_dagster.llm.endpoints import Endpoints

ROW_COUNTS_KEY = "rows"
"""The key of a table step's row counts in its metadata. A collapsed composite lists them by step."""


@dataclass(frozen=True, kw_only=True)
class RunEnvironment:
    """The run's context, as `bind_run` receives it. None of it is in the cache key."""

    delta_root: Path
    skip_cache: bool = False
    dry_run: bool = False
    """The run is a dry run, and must write nothing."""
    step_id: str | None = None
    step_name: str | None = None
    endpoints: Endpoints = field(default_factory=dict)

    @property
    def cache_dir(self) -> Path:
        """The model response cache directory under `delta_root`."""
        return self.delta_root / "operators" / "cache"


@dataclass(frozen=True, kw_only=True)
class Scheduling:
    """Where an operation's units may run."""

    thread_safe: bool = False
    """Units may run on the coordinator's threads: they release the GIL and change no process state."""
    needs_secret_variable: bool = False
    """Units read a secret environment variable, which Slurm jobs lack, so they run locally."""
    dagster_pool: str | None = None
    """The step's default concurrency pool."""


@dataclass(frozen=True, kw_only=True)
class FinalizedOutputs:
    """The changes that `finalize_outputs` makes to a step before it is published."""

    metadata: dict[str, Any] = field(default_factory=dict)
    """Added to the step's metadata."""
    revised: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """New values for the type-specific fields of outputs, by artifact id."""
    merged: Iterable[tuple[Sequence[str], Artifact]] = ()
    """Ids of outputs, each group with the draft that replaces it and takes its parents."""


class TableOperation(OperationDefinition):
    """An operation on the shards of one table, which are valid only together.

    The step runner calls `bind_run` first, even if the step is cached; `warm_up` when an earlier
    step of the same composite has cache misses; and `finalize_outputs` once every unit has a result.
    One failed unit fails the step, whatever the failure policy. The step is never fused, and its
    outputs are always stored. When it is published, the store adds the rows of its `row_events`
    outputs to the table of that name. For a curator, only `bind_run` is called.
    """

    def bind_run(self, environment: RunEnvironment) -> Self:
        """Return the operation as one run uses it, or raise InputError if it cannot run there."""
        return self

    def get_scheduling(self) -> Scheduling:
        return Scheduling()

    def warm_up(self) -> None:
        """Start, without blocking, the resources that thread-safe units will need."""

    def finalize_outputs(
        self, inputs: Mapping[str, Sequence[Any]], outputs: Mapping[str, Sequence[Any]]
    ) -> FinalizedOutputs:
        """Compute what needs all shards, such as their common schema. It runs in the coordinator."""
        return FinalizedOutputs()


def get_scheduling(operation: object) -> Scheduling:
    """Return any operation's scheduling constraints. Only a `TableOperation` has some."""
    return operation.get_scheduling() if isinstance(operation, TableOperation) else Scheduling()
