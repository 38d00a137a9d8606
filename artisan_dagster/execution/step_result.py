"""`StepResult`: the public view of a finished step."""

from functools import cached_property
from typing import Any

from artisan_dagster.core.errors import format_count
from artisan_dagster.core.records import Failure, Persistence, Status, StepRecord
from artisan_dagster.planning.step import OutputReference, build_output_reference
from artisan_dagster.store.artifact_store import Artifacts
from artisan_dagster.store.store import Store


class StepResult:
    """A step's counts, outputs and failures.

    A creator counts input items: `executed_count` ran this time, whether or not they failed, and
    `cached_count` were cache hits. A curator counts its output artifacts.
    """

    def __init__(self, record: StepRecord, store: Store) -> None:
        self.record, self.store = record, store
        self.step_name, self.step_number, self.step_run_id = (
            record.step_name,
            record.step_number,
            record.step_id,
        )
        self.status, self.success = record.status, record.success
        self.total_count, self.failed_count = record.total_count, record.failed_count
        self.executed_count, self.cached_count = record.executed_count, record.cached_count
        finished_count = record.total_count
        if record.recipe and record.status in (Status.CANCELLED, Status.FAILED):
            finished_count = record.executed_count + record.cached_count
        self.succeeded_count = max(finished_count - record.failed_count, 0)
        self.output_types = {role: stream.artifact_type for role, stream in record.outputs.items()}
        self.output_roles = frozenset(record.outputs)
        self.duration_seconds = (record.finished_at - record.started_at).total_seconds()
        self.metadata: dict[str, Any] = record.metadata

    @property
    def has_failures(self) -> bool:
        return self.failed_count > 0

    @property
    def reasons(self) -> list[str]:
        """Why the items that ran were not cached."""
        return list(self.metadata.get("reasons", ()))

    @cached_property
    def failures(self) -> list[Failure]:
        """The failed units, each with its `item`, `error`, `traceback` and `log`."""
        inner = [step["step_id"] for step in self.metadata.get("inner_steps", ())]
        return (
            self.store.catalog.read_failures([self.step_run_id, *inner])
            if self.failed_count
            else []
        )

    def output(self, role: str) -> OutputReference:
        """Return a reference to the output `role`, to wire into a later step."""
        return build_output_reference(
            self.step_name, self.step_number, self.step_run_id, self.output_types, role
        )

    def artifacts(self, role: str) -> Artifacts:
        """Return the artifacts of the output `role` as a lazy sequence, in stream order."""
        stream = self.record.outputs[self.output(role).role]
        return Artifacts(
            self.store.with_held() if stream.fate == Persistence.HELD else self.store.catalog,
            stream,
        )

    def summary(self) -> str:
        """Return the status and the item counts in one line."""
        counts = [format_count(self.total_count, "item")]
        for count, label in (
            (self.executed_count, "executed"),
            (self.cached_count, "cached"),
            (self.failed_count, "failed"),
        ):
            counts += [f"{count:,} {label}"] if count else []
        status = "partly failed" if self.status == Status.PARTIAL else self.status.value
        return f"{status}: {', '.join(counts)}"

    def __repr__(self) -> str:
        return f"<StepResult {self.step_number} {self.step_name!r} {self.summary()}>"
