"""The base class of the example creators that process each dataset independently."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import (
    ArtifactResult,
    ExecuteInput,
    PostprocessInput,
    PreprocessInput,
)
from artisan_dagster.operations.specs import InputSpec


class PerDataset(OperationDefinition):
    """Outputs the result of `derive` for each dataset in the first role. Writes no files."""

    independent_items = True

    class InputRole(StrEnum):
        dataset = "dataset"

    inputs = {"dataset": InputSpec(artifact_type="data", materialize=False)}

    def derive(self, dataset: Artifact) -> Sequence[Artifact]:
        raise NotImplementedError

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        return {"datasets": inputs.input_artifacts["dataset"]}

    def execute(self, inputs: ExecuteInput) -> list[Artifact]:
        return [draft for dataset in inputs.inputs["datasets"] for draft in self.derive(dataset)]

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        return ArtifactResult(artifacts={next(iter(self.outputs)): inputs.memory_outputs})
