"""The Dagster definitions for `make ui`: pipelines, a composite in each form, a sensor, a schedule."""

from pathlib import Path

import dagster as dg
import polars as pl

from artisan_dagster import (
    ArtifactIOManager,
    IngestData,
    build_definitions,
    build_file_sensor,
    build_graph,
    build_op,
    build_schedule,
)
from operators.showcase import WarmAndDry, fair_months_collapsed, fair_months_expanded
from operators.weather import MONTHS, wettest_months

DELTA_ROOT = Path(__file__).resolve().parent / "runs" / "delta"


@dg.asset(
    ins={"summaries": dg.AssetIn(["wettest_months", "summarise", "summary"])},
    group_name="wettest_months",
    kinds={"polars"},
)
def rain_by_year(summaries: pl.DataFrame) -> dg.MaterializeResult[None]:
    """A plain Dagster asset that loads a step's metrics as a data frame."""
    year = pl.col("artifact_name").str.extract(r"(\d{4})").alias("year")
    totals = summaries.group_by(year).agg(pl.col("rain_mm").sum().round(1)).sort("year")
    return dg.MaterializeResult(metadata={f"{year} (mm)": mm for year, mm in totals.rows()})


@dg.job(executor_def=dg.in_process_executor)
def fair_months_graph() -> None:
    """The composite as a graph, in a manually wired job."""
    build_graph(WarmAndDry)(months=build_op(IngestData, [MONTHS])())


defs = dg.Definitions.merge(
    build_definitions(
        wettest_months, fair_months_collapsed, fair_months_expanded, delta_root=DELTA_ROOT
    ),
    dg.Definitions(
        assets=[rain_by_year],
        jobs=[fair_months_graph],
        sensors=[build_file_sensor(wettest_months)],
        schedules=[build_schedule(fair_months_collapsed, "0 6 * * *")],
        resources={"artisan_io_manager": ArtifactIOManager(delta_root=DELTA_ROOT)},
    ),
)
