"""`decontaminate`: drops the rows that overlap a benchmark."""

import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest, ThresholdSpec
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.api.threshold_filter import create_threshold_drops
from artisan_dagster.rows.operators.native.benchmark_index import load_benchmark
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_column,
    declare_param,
    declare_params,
    declare_ratio,
)
from artisan_dagster.rows.operators.native.texts import get_row_text


class Decontaminate(ColumnOperator):
    manifest = OperatorManifest(
        name="decontaminate",
        version="1",
        kind="filter",
        description="Drop rows that are mostly benchmark text, or that contain most of a benchmark item.",
        params_schema=declare_params(
            "benchmark",
            benchmark=declare_param(
                "string",
                "Benchmark",
                "A file of rows, or a .txt file with an item on each line.",
                minLength=1,
                hint="evals/test.jsonl",
            ),
            benchmark_column=declare_column(
                "Benchmark column",
                "The column of the items. By default, each text in a row is an item.",
            ),
            column=COLUMN,
            n=declare_param(
                "integer",
                "N-gram size",
                "Words in an n-gram.",
                default=13,
                minimum=1,
                maximum=64,
                unit="words",
            ),
            threshold=declare_ratio(
                "Threshold",
                "Rows with a greater overlap are dropped.",
                default=0.5,
                hint="0 drops a row for a single shared n-gram",
            ),
            sha256=declare_param(
                "string",
                "SHA-256",
                "Refuse a benchmark file that has another hash.",
                pattern="^[0-9a-fA-F]{64}$",
                advanced=True,
            ),
        ),
        thresholds=[
            ThresholdSpec(param="threshold", statistic="overlap", unit="ratio", drop_when="above")
        ],
    )

    def files_for(self, params: Params) -> list[str]:
        return [params["benchmark"]]

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> dict[str, pl.Series]:
        return {"overlap": _compute_overlaps(batch, params, ctx)["overlap"]}

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        overlaps = _compute_overlaps(batch, params, ctx)
        item = overlaps["item"].str.head(200)
        events = create_threshold_drops(
            batch, overlaps.to_dict(), params, ctx, "benchmark_overlap", statistic_text=item
        )
        return OperatorResult(None, events)


def _compute_overlaps(batch: pa.Table, params: Params, ctx: RunContext) -> pl.DataFrame:
    benchmark = load_benchmark(
        params["benchmark"], params.get("benchmark_column"), params["n"], params.get("sha256")
    )
    return benchmark.compute_overlaps(
        get_row_text(batch, params.get("column"), ctx.content_columns)
    )
