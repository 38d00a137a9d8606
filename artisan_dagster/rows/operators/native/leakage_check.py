"""`leakage_check`: reports duplicates, near-duplicates and groups that span two splits."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native import minhash
from artisan_dagster.rows.operators.native.duplicates import DuplicateIndex
from artisan_dagster.rows.operators.native.labels import count_top_labels
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_column,
    declare_param,
    declare_params,
    raise_invalid_param,
)
from artisan_dagster.rows.table.columns import (
    OCCURRENCE,
    ROW_KEY,
    SPLIT,
)

MAX_SPLITS = 20
_MAX_EXAMPLES = 20
_LEAK_KINDS = ("exact", "near", "group")


class LeakageCheck(ColumnOperator):
    manifest = OperatorManifest(
        name="leakage_check",
        version="1",
        kind="report",
        scope="dataset",
        description="Report the rows that have a copy, a near-copy or a group mate in another split.",
        params_schema=declare_params(
            column=COLUMN,
            split_column=declare_column(
                "Split column", "The column that names each row's split.", default=SPLIT
            ),
            group_column=declare_column(
                "Group column", "Rows with one value in this column belong in one split."
            ),
            near_copies=declare_param(
                "boolean", "Near-copies", "Look for near-copies too.", default=True
            ),
            **minhash.PARAMS,
        ),
        resources={"cpu_class": "medium", "memory_class": "medium"},
    )
    column_params = ("column", "split_column", "group_column")

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        duplicates = DuplicateIndex.read(
            ctx, params.get("column"), split_column=params["split_column"]
        )
        rows = duplicates.rows.with_row_index("index").cast({"index": pl.Int64})
        if group := params.get("group_column"):
            rows = rows.with_columns(group=DuplicateIndex.read(ctx, group).rows["value"])
        splits = count_top_labels(rows[SPLIT].drop_nulls(), MAX_SPLITS + 1)
        if len(splits) > MAX_SPLITS:
            raise_invalid_param(
                "split_column", f"The column has more than {MAX_SPLITS} distinct splits."
            )
        if len(splits) < 2 and not ctx.sample and rows.height:
            message = (
                f"The rows are in {len(splits)} splits; at least 2 are required. "
                "Add a split step before this one, or set split_column."
            )
            raise OperatorError("no_splits", message)
        split_indices = {split["value"]: number for number, split in enumerate(splits)}
        rows = rows.with_columns(
            split=pl.col(SPLIT).replace_strict(split_indices, default=-1, return_dtype=pl.Int8)
        )
        leaks = [_find_equal_value_leaks(rows, "value", "exact")]
        if params["near_copies"]:
            leaks.append(
                _find_near_duplicate_leaks(
                    ctx, params, rows, duplicates.find_first_indices(), len(splits)
                )
            )
        if group:
            leaks.append(_find_equal_value_leaks(rows, "group", "group"))
        unique_leaks = pl.concat(leaks, how="diagonal").unique(
            ["index", "other_split"], keep="first", maintain_order=True
        )
        report = {
            "leaked_rows": unique_leaks["index"].n_unique(),
            "splits": splits,
            "rows_without_split": rows[SPLIT].null_count(),
            "pairs": [
                {
                    "split": name,
                    "other_split": other,
                    **_summarize_leaks(
                        unique_leaks.filter(
                            split=split_indices[name], other_split=split_indices[other]
                        ),
                        rows,
                    ),
                }
                for other, name in combinations(split_indices, 2)
            ],
        }
        return OperatorResult(None, report=report)


def _find_equal_value_leaks(rows: pl.DataFrame, name: str, kind: str) -> pl.DataFrame:
    """Pair each row with the first row of each larger split that has the same value in `name`."""
    assigned = rows.filter(pl.col("split") >= 0).select("index", "split", name).drop_nulls()
    first_rows = assigned.group_by(name, other_split="split").agg(other=pl.col("index").min())
    pairs = assigned.join(first_rows, on=name).filter(pl.col("other_split") < pl.col("split"))
    similarity = pl.lit(1.0 if kind == "exact" else None, pl.Float64)
    return pairs.drop(name).with_columns(kind=pl.lit(kind), similarity=similarity)


def _find_near_duplicate_leaks(
    ctx: RunContext, params: Params, rows: pl.DataFrame, first_indices: np.ndarray, split_count: int
) -> pl.DataFrame:
    splits = rows["split"].to_numpy()
    order = np.argsort(splits, kind="stable")
    mask = (first_indices == np.arange(len(first_indices))) & (splits >= 0)
    with minhash.MinhashIndex.from_input(ctx, params, mask) as index:
        pairs = index.find_similar_pairs(
            order, partial(_pair_across_splits, splits=splits, split_count=split_count)
        )
    pairs = pairs.sort("similarity", "earlier", descending=[True, False]).rename(
        {"earlier": "other"}
    )
    pairs = pairs.with_columns(
        other_split=rows["split"].gather(pairs["other"]), kind=pl.lit("near")
    )
    duplicates = rows.select("index", "split", later=pl.Series(first_indices))
    return pairs.join(duplicates, on="later", maintain_order="left").drop("later")


def _pair_across_splits(
    rows: np.ndarray, starts: np.ndarray, splits: np.ndarray, split_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair each row with the first and last rows of each larger split in the same bucket."""
    row_splits, positions = splits[rows], np.arange(len(rows))
    first = (positions == starts) | (np.diff(row_splits, prepend=-1) != 0)
    for split in range(split_count - 1):
        for candidates in (first & (row_splits == split), row_splits == split):
            latest = np.maximum.accumulate(np.where(candidates, positions, -1))
            indices = np.flatnonzero((row_splits > split) & (latest >= starts))
            yield rows[latest[indices]], rows[indices]


def _summarize_leaks(leaks: pl.DataFrame, rows: pl.DataFrame) -> dict[str, Any]:
    def get_identity(index: int) -> dict[str, Any]:
        return {"row_key": rows[ROW_KEY][index], "occurrence": rows[OCCURRENCE][index]}

    counts = {kind: leaks.filter(kind=kind).height for kind in _LEAK_KINDS}
    example_rows = (
        leaks.sort("index").head(_MAX_EXAMPLES).select("kind", "similarity", "index", "other")
    )
    examples = [
        {
            "kind": kind,
            "similarity": similarity,
            "row": get_identity(index),
            "other": get_identity(other),
        }
        for kind, similarity, index, other in example_rows.rows()
    ]
    return {**counts, "examples": examples}
