"""`alnum_ratio`: filters rows by the ratio of alphanumeric characters in their text."""

import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.api.threshold_filter import ThresholdFilter
from artisan_dagster.rows.operators.native.characters import count_alnum_characters
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_band,
    declare_params,
    declare_ratio,
)
from artisan_dagster.rows.operators.native.texts import get_row_text


class AlnumRatio(ColumnOperator, ThresholdFilter):
    manifest = OperatorManifest(
        name="alnum_ratio",
        version="1",
        kind="filter",
        description="Drop rows by the share of their characters that are letters or digits.",
        params_schema=declare_params(
            column=COLUMN,
            min_ratio=declare_ratio(
                "Minimum ratio",
                "Rows with a smaller share are dropped.",
                default=0.25,
                hint="English prose is near 0.8",
            ),
            max_ratio=declare_ratio(
                "Maximum ratio", "Rows with a larger share are dropped.", default=1.0
            ),
        ),
        thresholds=declare_band("alnum_ratio", "ratio", "min_ratio", "max_ratio"),
    )
    reason_code = "alnum_ratio_out_of_band"

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> dict[str, pl.Series]:
        text = get_row_text(batch, params.get("column"), ctx.content_columns)
        return {
            "alnum_ratio": pl.Series(count_alnum_characters(text)) / text.str.len_chars().clip(1)
        }
