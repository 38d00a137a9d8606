"""Example creators with no inputs."""

import random
import statistics
import time
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, Field

from artisan_dagster.artifacts.builtin import DataArtifact, LargeFileArtifact, MetricArtifact
from artisan_dagster.examples.csv_tables import format_csv, parse_csv
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import ArtifactResult, ExecuteInput, PostprocessInput
from artisan_dagster.operations.specs import OutputSpec

_NO_PARENT: dict[str, list[str]] = {"inputs": []}
_SCALES = {"x": 10, "y": 10, "z": 10, "score": 1}


def _draft_datasets(inputs: PostprocessInput) -> list[DataArtifact]:
    return [
        DataArtifact.draft(path.read_bytes(), path.name, inputs.step_number)
        for path in inputs.file_outputs
    ]


class DataGenerator(OperationDefinition):
    """Write `dataset_00000.csv` and so on, with the columns id, x, y, z and score."""

    name = "data_generator"
    description = "Generate CSV files of random numbers."

    class OutputRole(StrEnum):
        datasets = "datasets"

    outputs = {"datasets": OutputSpec(artifact_type="data", infer_lineage_from=_NO_PARENT)}

    class Params(BaseModel):
        count: int = Field(default=1, ge=1, description="The number of files.")
        rows_per_file: int = Field(default=10, ge=1, description="The rows in each file.")
        seed: int | None = Field(default=None, description="The random seed.")

    params: Params = Params()

    def execute(self, inputs: ExecuteInput) -> None:
        rng = random.Random(self.params.seed)
        for index in range(self.params.count):
            rows = [
                {"id": row}
                | {
                    name: round(rng.uniform(0, upper_bound), 4)
                    for name, upper_bound in _SCALES.items()
                }
                for row in range(self.params.rows_per_file)
            ]
            (inputs.execute_dir / f"dataset_{index:05d}.csv").write_bytes(
                format_csv(rows, ["id", *_SCALES])
            )

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        return ArtifactResult(artifacts={"datasets": _draft_datasets(inputs)})


class DataGeneratorWithMetrics(DataGenerator):
    """Generate datasets, each with a metric `<name>_metrics` as its child."""

    name = "data_generator_with_metrics"
    description = "Generate CSV files of random numbers, with their statistics."

    class OutputRole(StrEnum):
        datasets = "datasets"
        metrics = "metrics"

    outputs = DataGenerator.outputs | {
        "metrics": OutputSpec(artifact_type="metric", infer_lineage_from={"outputs": ["datasets"]})
    }

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        datasets, metrics = _draft_datasets(inputs), []
        for dataset in datasets:
            rows = parse_csv(dataset.read_content())
            columns = {name: [float(row[name]) for row in rows] for name in _SCALES}
            values: dict[str, Any] = {
                f"mean_{name}": statistics.fmean(column_values)
                for name, column_values in columns.items()
            }
            values |= {
                "std_score": statistics.stdev(columns["score"]) if len(rows) > 1 else 0.0,
                "row_count": len(rows),
            }
            metrics.append(
                MetricArtifact.draft(
                    values, f"{dataset.original_name}_metrics.json", inputs.step_number
                )
            )
        return ArtifactResult(artifacts={"datasets": datasets, "metrics": metrics})


class LargeFileGenerator(OperationDefinition):
    """Write `output_00000.bin` and so on, as large files."""

    name = "large_file_generator"
    description = "Generate files of random bytes."

    class OutputRole(StrEnum):
        files = "files"

    outputs = {"files": OutputSpec(artifact_type="large_file", infer_lineage_from=_NO_PARENT)}

    class Params(BaseModel):
        count: int = Field(default=1, ge=1, description="The number of files.")
        file_size_bytes: int = Field(default=1_000_000, ge=0, description="The size of each file.")
        seed: int | None = Field(default=None, description="The random seed.")

    params: Params = Params()

    def execute(self, inputs: ExecuteInput) -> None:
        rng, size, block_size = (
            random.Random(self.params.seed),
            self.params.file_size_bytes,
            1 << 20,
        )
        for index in range(self.params.count):
            with open(inputs.execute_dir / f"output_{index:05d}.bin", "wb") as file:
                for start in range(0, size, block_size):
                    file.write(rng.randbytes(min(block_size, size - start)))

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        drafts = [LargeFileArtifact.draft(external_path=path) for path in inputs.file_outputs]
        return ArtifactResult(artifacts={"files": drafts})


class Wait(OperationDefinition):
    """Sleep, and write `wait_marker.csv` with the requested and the actual time."""

    name = "wait"
    description = "Sleep for `duration` seconds."

    class OutputRole(StrEnum):
        output = "output"

    outputs = {"output": OutputSpec(artifact_type="data", infer_lineage_from=_NO_PARENT)}

    class Params(BaseModel):
        duration: float = Field(default=1.0, ge=0, description="Seconds to sleep.")

    params: Params = Params()

    def execute(self, inputs: ExecuteInput) -> None:
        start_time = time.monotonic()
        time.sleep(self.params.duration)
        row = {"requested": self.params.duration, "actual": round(time.monotonic() - start_time, 4)}
        (inputs.execute_dir / "wait_marker.csv").write_bytes(format_csv([row], list(row)))

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        return ArtifactResult(artifacts={"output": _draft_datasets(inputs)})
