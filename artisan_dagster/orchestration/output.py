"""`StepOutput`: the value of each output of an op that runs a step."""

import warnings
from dataclasses import dataclass

import dagster as dg

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.records import StepRecord, Stream
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.planning.step import Step
from artisan_dagster.store.artifact_store import Artifacts
from artisan_dagster.store.store import PendingCommit, Store

DONE = "done"
"""The placeholder role of a step with no outputs, because an asset requires one."""

AS_STREAM = "artisan/as_stream"
"""The metadata key that marks an input to load as a `Stream`, without its content."""


def get_output_roles(step: Step) -> dict[str, str]:
    return dict(step.output_types) or {DONE: ArtifactTypes.ANY}


def get_stream(record: StepRecord, role: str) -> Stream:
    return record.outputs.get(role) or Stream(record.step_id, 0, ArtifactTypes.ANY, role=role)


@dataclass(frozen=True)
class StepOutput:
    """One role of a published step, as returned by `asset_value` and `output_for_node`.

    Example:
        kept = job.execute_in_process().asset_value(["screen", "keep", "passthrough"])
        print(kept.result.executed_count, kept.artifacts[0].filename)
    """

    commit: PendingCommit
    role: str
    store: Store

    @property
    def stream(self) -> Stream:
        return get_stream(self.commit.record, self.role)

    @property
    def result(self) -> StepResult:
        return StepResult(self.commit.record, self.store)

    @property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.store.with_held(), self.stream)

    def to_dagster_output(self, output_name: str) -> dg.Output[StepOutput]:
        with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
            return dg.Output(self, output_name, data_version=dg.DataVersion(self.stream.stream_id))
