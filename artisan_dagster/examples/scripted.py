"""An example creator that runs an external tool."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from artisan_dagster.artifacts.builtin import DataArtifact
from artisan_dagster.operations.commands import format_args, run_command
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import (
    ArtifactResult,
    ExecuteInput,
    PostprocessInput,
    PreprocessInput,
)
from artisan_dagster.operations.settings import GroupByStrategy
from artisan_dagster.operations.specs import InputSpec, OutputSpec
from artisan_dagster.operations.tools import ToolSpec


class DataTransformerScript(OperationDefinition):
    """Run a script on each config of DataTransformerConfig, and output `<config>_variant_0.csv`."""

    name = "data_transformer_script"
    description = "Scale numeric columns and add noise, with an external script."
    group_by = GroupByStrategy.LINEAGE
    independent_items = True

    class InputRole(StrEnum):
        dataset = "dataset"
        config = "config"

    class OutputRole(StrEnum):
        dataset = "dataset"

    inputs = {
        # The config references its dataset, so materializing the config materializes the dataset.
        "dataset": InputSpec(artifact_type="data", materialize=False),
        "config": InputSpec(artifact_type="config"),
    }
    outputs = {
        "dataset": OutputSpec(
            artifact_type="data", infer_lineage_from={"inputs": ["dataset", "config"]}
        )
    }

    tool: ToolSpec = ToolSpec.model_construct(
        executable=Path(__file__).with_name("transform_script.py"), interpreter="python3"
    )

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        return {"configs": inputs.input_artifacts["config"]}

    def execute(self, inputs: ExecuteInput) -> list[Path]:
        outputs = []
        for index, config in enumerate(inputs.inputs["configs"]):
            outputs.append(inputs.execute_dir / f"{index}.csv")
            arguments = format_args({"config": config.materialized_path, "output": outputs[-1]})
            run_command(
                self.environments.current(),
                [*self.tool.parts(), *arguments],
                cwd=inputs.execute_dir,
                log_path=inputs.log_path,
            )
        return outputs

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        drafts = [
            DataArtifact.draft(
                output.read_bytes(),
                f"{group['config'].original_name}_variant_0.csv",
                parents=[group["dataset"], group["config"]],
            )
            for group, output in zip(inputs.grouped(), inputs.memory_outputs, strict=True)
        ]
        return ArtifactResult(artifacts={"dataset": drafts})
