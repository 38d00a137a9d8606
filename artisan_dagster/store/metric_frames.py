"""Pivots long-format metric values to a column for each key."""

from collections.abc import Sequence

import polars as pl

_EXACT_FLOAT = 2**53


def _build_value_expression(rows: pl.DataFrame) -> pl.Expr:
    """Return an expression for one key's values, in the narrowest type that fits them all."""
    kinds = [kind for kind in ("text", "boolean", "number") if rows[kind].count()]
    number = pl.col("number")
    is_integral = rows.select(
        ((number == number.floor()) & (number.abs() <= _EXACT_FLOAT)).all()
    ).item()
    values = {"text": pl.col("text"), "boolean": pl.col("boolean")}
    values["number"] = number.cast(pl.Int64) if is_integral and kinds else number
    if len(kinds) > 1:
        return pl.coalesce(values[kind].cast(pl.String) for kind in kinds)
    return values[kinds[0] if kinds else "number"]


def add_metric_columns(rows: pl.DataFrame, values: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """Add a column to `rows` for each `key` in `values`, which are rows of the `metrics` table.

    Where a row has several values of a key, that key's column holds lists. A key that is named like
    a column of `rows` gets the prefix `metric.`.
    """
    index = rows.select(on).with_row_index("row")
    values = values.join(index, on=list(on), maintain_order="right")
    parts = values.select("row", "key", "number", "text", "boolean").partition_by(
        "key", as_dict=True
    )
    used_names, columns = set(rows.columns), []
    for (key,), part in sorted(parts.items()):
        name = key
        while name in used_names or (name != key and (name,) in parts):
            name = f"metric.{name}"
        used_names.add(name)
        cells = part.select("row", value=_build_value_expression(part))
        if not cells["row"].equals(index["row"]):
            if not cells["row"].is_unique().all():
                cells = cells.group_by("row").agg(pl.col("value").sort())
            cells = index.select("row").join(cells, on="row", how="left", maintain_order="left")
        columns.append(cells["value"].alias(name))
    return rows.with_columns(columns)
