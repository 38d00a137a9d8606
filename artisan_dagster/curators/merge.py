"""`Merge`: concatenates streams."""

from collections.abc import Sequence
from enum import StrEnum

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import PassthroughResult
from artisan_dagster.operations.specs import OutputSpec
from artisan_dagster.store.artifact_store import ArtifactStore
from artisan_dagster.store.frames import to_id_series


class Merge(OperationDefinition):
    """Concatenate streams in argument order. An artifact that is in several appears once.

    Example:
        pipeline.run(Merge, inputs=[first.output("data"), second.output("data")]).output("merged")
    """

    name = "merge"
    description = "Join streams into one."
    runtime_defined_inputs = True
    independent_input_streams = True

    class OutputRole(StrEnum):
        merged = "merged"

    outputs = {"merged": OutputSpec(required=False)}

    def get_associated_types(self, role: str) -> Sequence[str]:
        return ()

    def get_output_type(self, role: str, input_types: Sequence[str]) -> str:
        return input_types[0] if len(set(input_types)) == 1 else ArtifactTypes.ANY

    def execute_curator(
        self, inputs: dict[str, pl.DataFrame], step_number: int, artifact_store: ArtifactStore
    ) -> PassthroughResult:
        ids = pl.concat(
            [to_id_series([]), *(to_id_series(frame["artifact_id"]) for frame in inputs.values())]
        )
        return PassthroughResult(passthrough={"merged": ids.unique(maintain_order=True).to_list()})
