"""`Filter`: selects artifacts by their metrics."""

from collections.abc import Sequence
from enum import StrEnum

import polars as pl
from pydantic import BaseModel, Field, PositiveInt

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.curators.criteria import Criterion
from artisan_dagster.curators.evaluation import Evaluation
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import PassthroughResult
from artisan_dagster.operations.specs import InputSpec, OutputSpec
from artisan_dagster.store.artifact_store import ArtifactStore
from artisan_dagster.store.frames import to_id_series


class Filter(OperationDefinition):
    """Keep the artifacts whose metrics meet every criterion.

    The metrics are not wired in. They are those that earlier steps of this run derived from the
    artifacts, at any depth. `result.metadata["diagnostics"]` has the counts and the funnel.

    Example:
        pipeline.run(
            Filter,
            inputs={"passthrough": files.output("data")},
            params={"criteria": [{"metric": "fit.r2", "operator": "gt", "value": 0.9}]},
        ).output("passthrough")
    """

    name = "filter"
    description = "Keep the artifacts whose metrics meet every criterion."

    class InputRole(StrEnum):
        passthrough = "passthrough"

    class OutputRole(StrEnum):
        passthrough = "passthrough"

    inputs = {"passthrough": InputSpec()}
    outputs = {"passthrough": OutputSpec(required=False)}

    class Params(BaseModel):
        criteria: list[Criterion] = Field(
            default=[], description="An artifact must pass all of these."
        )
        passthrough_failures: bool = Field(
            default=False, description="Keep everything, and only report what would be removed."
        )
        chunk_size: PositiveInt = Field(
            default=100_000, description="Artifacts evaluated at a time."
        )

    params: Params = Params()

    def get_output_type(self, role: str, input_types: Sequence[str]) -> str:
        return input_types[0] if len(set(input_types)) == 1 else ArtifactTypes.ANY

    def execute_curator(
        self, inputs: dict[str, pl.DataFrame], step_number: int, artifact_store: ArtifactStore
    ) -> PassthroughResult:
        candidates, criteria = (
            to_id_series(inputs["passthrough"]["artifact_id"]),
            self.params.criteria,
        )
        streams = artifact_store.metric_streams() if criteria and len(candidates) else []
        wired = artifact_store.scope.wired if artifact_store.scope else ()
        evaluation = Evaluation(
            artifact_store.catalog, artifact_store.history, candidates, streams, wired
        )
        criteria = criteria if len(candidates) else []
        passing, diagnostics = evaluation.build_diagnostics(
            criteria, evaluation.evaluate_criteria(criteria, self.params.chunk_size)
        )
        diagnostics["passthrough_failures"] = self.params.passthrough_failures
        kept = candidates if self.params.passthrough_failures else candidates.filter(passing)
        return PassthroughResult(
            passthrough={"passthrough": kept.to_list()}, metadata={"diagnostics": diagnostics}
        )
