"""`regex_filter`: drops the rows that match a pattern, or those that do not."""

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
    declare_param,
    declare_params,
    raise_invalid_param,
)
from artisan_dagster.rows.operators.native.texts import get_row_text

_MAX_EXCERPT_LENGTH = 200


class RegexFilter(ColumnOperator):
    manifest = OperatorManifest(
        name="regex_filter",
        version="1",
        kind="filter",
        description="Drop the rows whose text matches a regular expression, or keep only those.",
        params_schema=declare_params(
            "pattern",
            column=COLUMN,
            pattern=declare_param(
                "string",
                "Pattern",
                "A regular expression in Rust's syntax, which may match anywhere in the text.",
                minLength=1,
                hint="No look-around or backreferences",
            ),
            mode=declare_enum(
                "Mode",
                "Exclude the rows that match, or keep only those.",
                ["exclude", "keep"],
                default="exclude",
            ),
            ignore_case=declare_param(
                "boolean", "Ignore case", "Match letters in either case.", default=False
            ),
        ),
    )

    def check_params(self, params: Params) -> None:
        try:
            pl.Series([""]).str.contains(_build_pattern(params))
        except pl.exceptions.ComputeError as error:
            lines = str(error).splitlines()
            cause = next((line for line in lines if line.startswith("error: ")), lines[0])
            raise_invalid_param(
                "pattern",
                f"Invalid regular expression: {cause.removeprefix('error: ').rstrip('.')}.",
            )

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        text, pattern = (
            get_row_text(batch, params.get("column"), ctx.content_columns),
            _build_pattern(params),
        )
        matched, rows = text.str.contains(pattern).fill_null(False), get_identities(batch)
        if params["mode"] == "keep":
            event = ctx.drop(
                rows.filter(~matched),
                "pattern_not_matched",
                "The text does not match the pattern.",
                statistic_name="matched",
                statistic_value=0,
            )
        else:
            event = ctx.drop(
                rows.filter(matched),
                "pattern_matched",
                "The text matches the pattern.",
                statistic_name="matched",
                statistic_value=1,
                statistic_text=text.filter(matched)
                .str.extract(pattern, 0)
                .str.head(_MAX_EXCERPT_LENGTH),
            )
        return OperatorResult(None, [event])


def _build_pattern(params: Params) -> str:
    return f"{'(?i)' if params['ignore_case'] else ''}{params['pattern']}"
