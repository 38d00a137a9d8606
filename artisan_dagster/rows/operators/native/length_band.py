"""`length_band`: drops text that is too short or too long."""

import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.api.threshold_filter import ThresholdFilter
from artisan_dagster.rows.operators.native.characters import count_words
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_band,
    declare_enum,
    declare_param,
    declare_params,
)
from artisan_dagster.rows.operators.native.texts import get_row_text


class LengthBand(ColumnOperator, ThresholdFilter):
    manifest = OperatorManifest(
        name="length_band",
        version="1",
        kind="filter",
        description="Drop rows whose text is too short or too long.",
        params_schema=declare_params(
            column=COLUMN,
            unit=declare_enum(
                "Unit",
                "Count Unicode code points, or words between whitespace.",
                ["characters", "words"],
                default="characters",
            ),
            min_length=declare_param(
                "integer", "Minimum length", "Shorter rows are dropped.", default=0, minimum=0
            ),
            max_length=declare_param(
                "integer", "Maximum length", "Longer rows are dropped.", default=100_000, minimum=0
            ),
        ),
        thresholds=declare_band("length", "characters or words", "min_length", "max_length"),
    )
    reason_code = "length_out_of_band"

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> dict[str, pl.Series]:
        text = get_row_text(batch, params.get("column"), ctx.content_columns)
        if params["unit"] == "characters":
            return {"length": text.str.len_chars()}
        return {"length": pl.Series(count_words(text)).set(text.is_null(), None)}
