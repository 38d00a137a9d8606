"""`label_balancer`: caps the number of rows in each class."""

import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.labels import (
    DRAW_ORDER,
    count_top_labels,
    read_rows_with_draws,
)
from artisan_dagster.rows.operators.native.params import (
    SEED,
    ColumnOperator,
    declare_column,
    declare_param,
    declare_params,
)


class LabelBalancer(ColumnOperator):
    manifest = OperatorManifest(
        name="label_balancer",
        version="1",
        kind="selector",
        scope="dataset",
        description="Drop random rows from each class that has too many.",
        params_schema=declare_params(
            "label_column",
            label_column=declare_column("Label column", "The column that holds each row's class."),
            max_per_class=declare_param(
                "integer",
                "Maximum per class",
                "How many rows a class keeps. By default, as many as the smallest class has.",
                minimum=1,
                unit="rows",
            ),
            seed=SEED,
        ),
    )
    column_params = ("label_column",)

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        rows = read_rows_with_draws(ctx, params["seed"], label=params["label_column"]).sort(
            DRAW_ORDER
        )
        rows = rows.with_columns(
            size=pl.len().over("label"), rank=pl.int_range(pl.len()).over("label")
        )
        # Exclude unlabelled rows, so that a few of them cannot set the cap for every class.
        smallest = rows.drop_nulls("label")["size"].min() or rows.height
        cap = min(params.get("max_per_class", smallest), rows.height)
        excess = rows.filter(pl.col("rank") >= cap)
        event = ctx.drop(
            excess,
            "class_over_cap",
            "The row's class has more rows than the cap, and others were drawn.",
            statistic_name="class_size",
            statistic_value=excess["size"],
            statistic_text=excess["label"].str.head(200),
            threshold=cap,
            comparator=">",
        )
        classes = [c | {"kept": min(c["rows"], cap)} for c in count_top_labels(rows["label"], 100)]
        return OperatorResult(None, [event], report={"max_per_class": cap, "classes": classes})
