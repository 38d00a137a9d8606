"""Finds Seattle's wettest months in four years of daily weather. `data/README.md` has the credit."""

import csv
import io
from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import Field

from artisan_dagster import (
    ArtifactResult,
    DataArtifact,
    ExecuteInput,
    ExecutionConfig,
    Filter,
    IngestData,
    InputSpec,
    MetricArtifact,
    OperationDefinition,
    OutputSpec,
    PipelineManager,
    PostprocessInput,
    PreprocessInput,
)

MONTHS = Path(__file__).resolve().parent / "data" / "seattle-weather"


class SummariseMonth(OperationDefinition):
    """Describe one month of daily weather. It is called, and cached, once for each month."""

    name = "summarise_month"
    description = "Total a month's rain and average its temperature."

    class InputRole(StrEnum):
        month = "month"

    class OutputRole(StrEnum):
        summary = "summary"

    inputs = {"month": InputSpec(artifact_type="data")}
    outputs = {
        "summary": OutputSpec(artifact_type="metric", infer_lineage_from={"inputs": ["month"]})
    }

    wet_day_mm: float = Field(default=1.0, gt=0, description="The minimum rainfall of a wet day.")

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        return {"paths": [month.materialized_path for month in inputs.input_artifacts["month"]]}

    def execute(self, inputs: ExecuteInput) -> list[dict[str, float]]:
        return [self._summarise_file(path) for path in inputs.inputs["paths"]]

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        months = zip(inputs.input_artifacts["month"], inputs.memory_outputs, strict=True)
        drafts = [
            MetricArtifact.draft(summary, f"{month.original_name}_summary")
            for month, summary in months
        ]
        return ArtifactResult(artifacts={"summary": drafts})

    def _summarise_file(self, path: Path) -> dict[str, float]:
        with path.open(newline="") as file:
            days = list(csv.DictReader(file))
        rain = [float(day["precipitation"]) for day in days]
        return {
            "rain_mm": round(sum(rain), 1),
            "wet_days": sum(rain_mm >= self.wet_day_mm for rain_mm in rain),
            "wettest_day_mm": max(rain),
            "mean_high_c": round(fmean(float(day["temp_max"]) for day in days), 1),
        }


class RankMonths(OperationDefinition):
    """Put the months' summaries in one table, wettest first. An aggregate gets all inputs at once."""

    name = "rank_months"
    description = "Put the months in one table, wettest first."
    execution: ExecutionConfig = ExecutionConfig(artifacts_per_unit="all")

    class InputRole(StrEnum):
        months = "months"

    class OutputRole(StrEnum):
        table = "table"

    inputs = {"months": InputSpec(artifact_type="data", hydrate=False, with_associated=("metric",))}
    outputs = {"table": OutputSpec(artifact_type="data", infer_lineage_from={"inputs": ["months"]})}

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        rows = [
            {"month": month.original_name, **summary.values}
            for month in inputs.input_artifacts["months"]
            for summary in inputs.associated_artifacts(month, "metric")
        ]
        return {"rows": rows}

    def execute(self, inputs: ExecuteInput) -> bytes:
        text = io.StringIO()
        columns = ["month", "rain_mm", "wet_days", "wettest_day_mm", "mean_high_c"]
        table = csv.DictWriter(text, columns, lineterminator="\n")
        table.writeheader()
        table.writerows(sorted(inputs.inputs["rows"], key=lambda row: -row["rain_mm"]))
        return text.getvalue().encode()

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        draft = DataArtifact.draft(inputs.memory_outputs, "wettest_months.csv")
        return ArtifactResult(artifacts={"table": [draft]})


def wettest_months(pipeline: PipelineManager) -> None:
    """Rank the months in which Seattle had over 200 mm of rain."""
    months = pipeline.run(IngestData, name="ingest", inputs=[MONTHS]).output("data")
    pipeline.run(SummariseMonth, name="summarise", inputs={"month": months})
    wettest = pipeline.run(
        Filter,
        name="keep",
        inputs={"passthrough": months},
        params={"criteria": [{"metric": "rain_mm", "operator": "gt", "value": 200}]},
    )
    pipeline.run(RankMonths, name="rank", inputs={"months": wettest.output("passthrough")})
