"""`metadata_value_filter`: drops rows by the value of a column."""

import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.events import get_identities
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.labels import cast_to_labels
from artisan_dagster.rows.operators.native.params import (
    ColumnOperator,
    declare_column,
    declare_enum,
    declare_param,
    declare_params,
    raise_invalid_param,
)
from artisan_dagster.rows.operators.native.texts import edit_items, read_column


class MetadataValueFilter(ColumnOperator):
    manifest = OperatorManifest(
        name="metadata_value_filter",
        version="1",
        kind="filter",
        description="Drop the rows that have one of some values in a column, or keep only those.",
        params_schema=declare_params(
            "column",
            "values",
            column=declare_column(
                "Column", "The column to look in. A list matches if any of its items does."
            ),
            values=declare_param(
                "array",
                "Values",
                "The values to look for, as text. They are read as the column's type.",
                items={"type": "string"},
                hint='Quote numbers, booleans and dates: "3", "true", "2024-05-01"',
            ),
            mode=declare_enum(
                "Mode",
                "Exclude the rows that match, or keep only those.",
                ["exclude", "keep"],
                default="exclude",
            ),
            match_null=declare_param(
                "boolean",
                "Match null",
                "Count a missing value as one of the values.",
                default=False,
            ),
        ),
    )

    def check_params(self, params: Params) -> None:
        if not (params["values"] or params["match_null"]):
            raise_invalid_param("values", "Specify at least one value, or set match_null.")

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        actual = read_column(batch, params["column"])
        if isinstance(actual.dtype, pl.List):
            matched = edit_items(actual, lambda items: _match_values(items, params)).list.any()
            labels = edit_items(
                actual, lambda items: cast_to_labels(items.alias(actual.name))
            ).list.join(", ")
        else:
            matched, labels = _match_values(actual, params), cast_to_labels(actual)
        keep = params["mode"] == "keep"
        dropped = matched.fill_null(params["match_null"]) != keep
        event = ctx.drop(
            get_identities(batch).filter(dropped),
            "value_excluded",
            f"The row's {actual.name} is {'not ' * keep}one of the listed values.",
            statistic_name=actual.name,
            statistic_text=labels.filter(dropped).str.head(200),
        )
        return OperatorResult(None, [event])


def _match_values(actual: pl.Series, params: Params) -> pl.Series:
    """Flag the `actual` values that are in `params["values"]`. Null stays null."""
    dtype, requested = actual.dtype, pl.Series(params["values"], dtype=pl.String)
    if dtype == pl.Boolean:
        values = requested.str.to_lowercase().replace_strict(
            {"true": True, "false": False}, default=None, return_dtype=dtype
        )
    elif dtype.is_integer():
        # The same column may be a float in another shard, so accept any number.
        numbers = requested.cast(pl.Float64, strict=False)
        _check_parsed_values(numbers, actual, requested)
        integers = numbers.set(numbers != numbers.floor(), None).cast(dtype, strict=False)
        return actual.is_in(requested.cast(dtype, strict=False).fill_null(integers).implode())
    elif dtype.is_numeric():
        values = requested.cast(dtype, strict=False)
    elif dtype.is_temporal():
        try:
            values = requested.str.strptime(dtype, strict=False)  # type: ignore[arg-type]
        except pl.exceptions.ComputeError, ValueError:
            values = requested.clear(len(requested))
    else:
        actual, values = cast_to_labels(actual.alias(params["column"])), requested
    _check_parsed_values(values, actual.alias(params["column"]), requested)
    return actual.is_in(values.cast(actual.dtype).implode())


def _check_parsed_values(values: pl.Series, actual: pl.Series, requested: pl.Series) -> None:
    if values.has_nulls():
        invalid = requested.filter(values.is_null())[0]
        raise_invalid_param(
            "values",
            f"{invalid!r} cannot be a value of {actual.name!r}, whose type is {actual.dtype}.",
        )
