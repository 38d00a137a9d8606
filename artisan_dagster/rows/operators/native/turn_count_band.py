"""`turn_count_band`: drops chats with too few or too many turns."""

import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.api.threshold_filter import ThresholdFilter
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_band,
    declare_param,
    declare_params,
)
from artisan_dagster.rows.operators.native.texts import get_list_columns


class TurnCountBand(ColumnOperator, ThresholdFilter):
    manifest = OperatorManifest(
        name="turn_count_band",
        version="1",
        kind="filter",
        description="Drop chats that have too few or too many turns.",
        params_schema=declare_params(
            column=COLUMN,
            min_turns=declare_param(
                "integer",
                "Minimum turns",
                "Shorter chats are dropped.",
                default=1,
                minimum=0,
                unit="turns",
            ),
            max_turns=declare_param(
                "integer",
                "Maximum turns",
                "Longer chats are dropped.",
                default=64,
                minimum=0,
                unit="turns",
            ),
        ),
        thresholds=declare_band("turn_count", "turns", "min_turns", "max_turns"),
    )
    reason_code = "turns_out_of_band"

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> dict[str, pl.Series]:
        chats = get_list_columns(batch, self.columns_for(params), ctx.content_columns)
        counts = pl.DataFrame([chat.list.len() for chat in chats])
        present = pl.any_horizontal(pl.all().is_not_null())
        return {
            "turn_count": counts.select(
                pl.when(present).then(pl.sum_horizontal(pl.all()))
            ).to_series()
        }
