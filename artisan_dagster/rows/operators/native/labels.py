"""Reads label columns, whose values identify classes or groups."""

from typing import Any

import polars as pl

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.input_batches import iter_input_batches
from artisan_dagster.rows.operators.native.texts import read_column
from artisan_dagster.rows.table.columns import IDENTITY, OCCURRENCE, ROW_KEY

DRAW_ORDER = ["draw", ROW_KEY, OCCURRENCE]


def is_scalar(dtype: pl.DataType) -> bool:
    return not dtype.is_nested() and dtype not in (pl.Binary, pl.Duration)


def cast_to_labels(values: pl.Series) -> pl.Series:
    """Cast scalar `values` to strings. NaN becomes null."""
    dtype = values.dtype
    if not is_scalar(dtype):
        message = f"The column {values.name!r} has type {dtype}; expected text, numbers, booleans or dates."
        raise OperatorError("column_not_scalar", message, {"column": values.name})
    return (values.fill_nan(None) if dtype.is_float() else values).cast(pl.String)


def read_rows_with_draws(ctx: RunContext, seed: int, **labels: str | None) -> pl.DataFrame:
    """Return each row's identity, its random `draw`, and one string column per `labels` keyword.

    `labels` maps output names to input columns. An output whose input column is None is all null.
    """
    parts = []
    for batch in iter_input_batches(ctx, [name for name in labels.values() if name]):
        values = {
            label: cast_to_labels(read_column(batch, name)) if name else pl.lit(None, pl.String)
            for label, name in labels.items()
        }
        rows = pl.DataFrame(batch.select(IDENTITY))
        parts.append(rows.with_columns(draw=pl.Series(ctx.draws(rows, seed)), **values))
    return pl.concat(parts)


def count_top_labels(labels: pl.Series, limit: int) -> list[dict[str, Any]]:
    """Return the `limit` most frequent labels as report entries with `value` and `rows`."""
    counts = labels.alias("value").value_counts(name="rows")
    top = counts.sort("rows", "value", descending=[True, False]).head(limit)
    return top.with_columns(pl.col("value").str.head(200)).to_dicts()
