"""`empty_content`: drops rows that have no text."""

import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.events import get_identities
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_enum,
    declare_params,
)
from artisan_dagster.rows.operators.native.texts import (
    edit_items,
    flatten_text,
    get_text_columns,
    is_blank,
)


class EmptyContent(ColumnOperator):
    manifest = OperatorManifest(
        name="empty_content",
        version="1",
        kind="filter",
        description="Drop rows whose text is null, or only whitespace and invisible characters.",
        params_schema=declare_params(
            column=COLUMN,
            when=declare_enum(
                "Drop when",
                "Whether all of a row's text must be empty, or any one column or turn.",
                ["all", "any"],
                default="all",
            ),
        ),
    )

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        columns = get_text_columns(batch, params.get("column"), ctx.content_columns, scalars=True)
        drop_on_any = params["when"] == "any"
        blanks = pl.DataFrame(
            [_flag_blank_rows(values, drop_on_any).alias(values.name) for values in columns]
        )
        count = blanks.sum_horizontal()
        empty = count >= (1 if drop_on_any else blanks.width)
        blank_names = (pl.when(blank).then(pl.lit(blank.name)) for blank in blanks.filter(empty))
        event = ctx.drop(
            get_identities(batch).filter(empty),
            "empty_content",
            "A column or a turn has no text." if drop_on_any else "The row has no text.",
            statistic_name="empty_columns",
            statistic_value=count.filter(empty),
            statistic_text=pl.select(
                pl.concat_str(blank_names, separator=", ", ignore_nulls=True)
            ).to_series(),
        )
        return OperatorResult(None, [event])


def _flag_blank_rows(values: pl.Series, any_turn: bool) -> pl.Series:
    blank = is_blank(flatten_text(values))
    if any_turn and isinstance(values.dtype, pl.List):
        blank |= (
            edit_items(values, lambda turns: is_blank(flatten_text(turns)))
            .list.any()
            .fill_null(False)
        )
    return blank
