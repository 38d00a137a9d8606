"""`profile`: reports summary statistics for each column."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native import texts
from artisan_dagster.rows.operators.native.characters import count_words, hash_texts
from artisan_dagster.rows.operators.native.input_batches import iter_input_batches
from artisan_dagster.rows.operators.native.labels import cast_to_labels, count_top_labels, is_scalar
from artisan_dagster.rows.operators.native.params import (
    ColumnOperator,
    declare_name_list,
    declare_param,
    declare_params,
)
from artisan_dagster.rows.table.columns import (
    ORIGIN,
    ROW_KEY,
    SPLIT,
    get_column_role,
    get_user_columns,
)

_QUANTILES = {"p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}
_MAX_LABEL_LENGTH = 80


class Profile(ColumnOperator):
    manifest = OperatorManifest(
        name="profile",
        version="1",
        kind="report",
        scope="dataset",
        description="Report each column's nulls, distinct values, lengths and commonest values.",
        params_schema=declare_params(
            columns=declare_name_list("Columns", "The columns to describe. By default, all."),
            top_values=declare_param(
                "integer",
                "Top values",
                "How many of the commonest values to list.",
                default=10,
                minimum=0,
                maximum=100,
            ),
        ),
    )
    column_params = ("columns",)

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        rows = pl.DataFrame(ctx.input_reader.read_all([SPLIT, ORIGIN]))
        report = {
            "rows": rows.height,
            "duplicate_rows": rows.height - rows[ROW_KEY].n_unique(),
            "splits": count_top_labels(rows[SPLIT].drop_nulls(), 100),
            "origins": count_top_labels(rows[ORIGIN].drop_nulls(), 100),
            "columns": {
                name: _profile_column(ctx, name, params["top_values"])
                for name in params.get("columns") or get_user_columns(batch.column_names)
            },
        }
        return OperatorResult(None, report=report)


def _profile_column(ctx: RunContext, name: str, top_value_limit: int) -> dict[str, Any]:
    """Profile the column `name`. Reading one column at a time bounds memory use on wide tables."""
    parts = [
        _compute_row_metrics(texts.read_column(batch, name).alias("value"))
        for batch in iter_input_batches(ctx, [name])
    ]
    metrics = pl.concat(parts, how="diagonal_relaxed", rechunk=True)
    report: dict[str, Any] = {
        "type": str(ctx.input_reader.schema.field(name).type),
        "role": get_column_role(name, ctx.content_columns),
        "nulls": metrics["null"].sum(),
    }
    if "blank" in metrics:
        report["blank"] = metrics["blank"].sum()
    for metric in ("value", "characters", "words", "items"):
        if metric in metrics and (numbers := metrics[metric].drop_nulls()).len():
            report[metric] = _summarize_numbers(numbers)
    if "hash" in metrics:
        report["distinct"] = metrics["hash"].drop_nulls().n_unique()
        counts = (
            metrics.select("hash")
            .with_row_index()
            .drop_nulls()
            .group_by("hash")
            .agg(pl.col("index").min(), rows=pl.len())
        )
        counts = counts.filter(pl.col("rows") > 1).sort("rows", "index", descending=[True, False])
        report["top_values"] = _read_top_values(ctx, name, counts.head(top_value_limit))
    return report


def _compute_row_metrics(values: pl.Series) -> pl.DataFrame:
    dtype, null = values.dtype, values.is_null()
    metrics = {"null": null}
    if dtype.is_numeric():
        numbers = values.cast(pl.Float64)
        metrics["value"] = numbers.set(~numbers.is_finite().fill_null(True), None)
    if dtype == pl.List:
        metrics["items"] = values.list.len()
    if texts.contains_text(dtype):
        text = texts.flatten_text(values)
        metrics["blank"] = texts.is_blank(text) & ~null
        metrics["characters"] = text.str.len_chars()
        metrics["words"] = pl.Series(count_words(text)).set(text.is_null(), None)
    if is_scalar(dtype):
        labels = cast_to_labels(values)
        metrics["hash"] = pl.Series(hash_texts(labels.fill_null(""))).set(labels.is_null(), None)
    return pl.DataFrame(metrics)


def _summarize_numbers(values: pl.Series) -> dict[str, float]:
    numbers = values.to_numpy()
    quantiles = np.quantile(numbers, list(_QUANTILES.values())).tolist()
    summary = {
        "min": numbers.min().item(),
        "max": numbers.max().item(),
        "mean": numbers.mean().item(),
    }
    return summary | dict(zip(_QUANTILES, quantiles, strict=True))


def _read_top_values(ctx: RunContext, name: str, counts: pl.DataFrame) -> list[dict[str, Any]]:
    """Look up the value at each `index` of `counts`, which was aggregated by hash."""
    labels: dict[int, str] = {}
    indices, start = counts["index"].to_numpy().astype(np.int64), 0
    for batch in ctx.input_reader([name]) if len(indices) else ():
        batch_indices = indices[(indices >= start) & (indices < start + batch.num_rows)]
        values = cast_to_labels(
            texts.read_column(batch, name).gather(batch_indices - start)
        ).str.head(_MAX_LABEL_LENGTH)
        labels |= zip(batch_indices.tolist(), values, strict=True)
        if (start := start + batch.num_rows) > indices.max():
            break
    return [{"value": labels[index], "rows": rows} for _, index, rows in counts.rows()]
