"""One composite over the weather data, collapsed into one step and expanded into several."""

from enum import StrEnum

from pydantic import Field

from artisan_dagster import (
    CompositeContext,
    CompositeDefinition,
    Filter,
    IngestData,
    InputSpec,
    OutputSpec,
    PipelineManager,
)
from operators.weather import MONTHS, SummariseMonth


class WarmAndDry(CompositeDefinition):
    """Summarise each month, and keep those that were warm and had few wet days."""

    name = "warm_and_dry"

    class InputRole(StrEnum):
        months = "months"

    class OutputRole(StrEnum):
        months = "months"

    inputs = {"months": InputSpec(artifact_type="data")}
    outputs = {"months": OutputSpec(artifact_type="data")}

    least_high_c: float = Field(
        default=20.0, description="The minimum mean daily high, in Celsius."
    )
    most_wet_days: int = Field(default=3, ge=0, description="The maximum wet days in the month.")

    def compose(self, ctx: CompositeContext) -> None:
        ctx.run(SummariseMonth, name="summarise", inputs={"month": ctx.input("months")})
        criteria = [
            {"metric": "mean_high_c", "operator": "ge", "value": self.least_high_c},
            {"metric": "wet_days", "operator": "le", "value": self.most_wet_days},
        ]
        kept = ctx.run(
            Filter,
            name="keep",
            inputs={"passthrough": ctx.input("months")},
            params={"criteria": criteria},
        )
        ctx.output("months", kept.output("passthrough"))


def fair_months_collapsed(pipeline: PipelineManager) -> None:
    """Find the warm, dry months in one step, which stores only its final output."""
    months = pipeline.run(IngestData, name="ingest", inputs=[MONTHS]).output("data")
    pipeline.run(WarmAndDry, inputs={"months": months})


def fair_months_expanded(pipeline: PipelineManager) -> None:
    """Find the same months, with an asset for each of the composite's steps."""
    months = pipeline.run(IngestData, name="ingest", inputs=[MONTHS]).output("data")
    pipeline.expand(WarmAndDry, inputs={"months": months})
