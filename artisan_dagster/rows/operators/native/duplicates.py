"""Finds exact duplicate rows."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.events import get_identities
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native import texts
from artisan_dagster.rows.operators.native.input_batches import iter_input_batches
from artisan_dagster.rows.operators.native.labels import cast_to_labels
from artisan_dagster.rows.table import keys
from artisan_dagster.rows.table.columns import ROW_KEY, SPLIT, with_column

_VALUE = pl.col("value")


@dataclass(frozen=True)
class DuplicateIndex:
    """Each row's identity, its split, and a `value` key: equal for duplicates, null for a null row."""

    rows: pl.DataFrame

    @classmethod
    def read(
        cls,
        ctx: RunContext,
        column: str | None,
        *,
        collapse: bool = False,
        split_column: str = SPLIT,
    ) -> DuplicateIndex:
        """Compute keys for `column`, or the content columns, with the row key's canonicalization."""
        names = [column] if column else ctx.content_columns
        # The stored row key already covers the content columns, so no text needs to be read.
        use_row_key = {*names} == {*ctx.content_columns} and not collapse
        null_key = keys.compute_row_keys(pa.table({names[0]: pa.nulls(1)}), names)[0]
        parts = []
        for batch in iter_input_batches(ctx, [split_column, *([] if use_row_key else names)]):
            split = cast_to_labels(texts.read_column(batch, split_column)).alias(SPLIT)
            rows = get_identities(batch).with_columns(split)
            key = rows[ROW_KEY] if use_row_key else _compute_keys(batch, names, collapse)
            parts.append(
                rows.with_columns(value=keys.truncate_keys(key.set(key == null_key, None)))
            )
        return cls(pl.concat(parts))

    def find_first_indices(self) -> np.ndarray:
        """Return, for each row, the index of the first equal row in its split (possibly its own)."""
        # Sorting uses a fraction of the memory of `group_by`.
        rows = self.rows.select(_VALUE, split=self.encode_splits()).with_row_index("index")
        rows = rows.drop_nulls().sort("value", maintain_order=True)
        rows = rows.sort("split", maintain_order=True) if rows["split"].max() else rows
        starts_group = _VALUE.ne_missing(_VALUE.shift()) | pl.col("split").ne_missing(
            pl.col("split").shift()
        )
        first_indices = np.arange(self.rows.height)
        first_indices[rows["index"]] = rows.select(
            pl.when(starts_group).then("index").forward_fill()
        ).to_series()
        return first_indices

    def encode_splits(self) -> pl.Series:
        """Number the splits from 1. A row without a split gets 0."""
        splits = self.rows[SPLIT]
        names = pl.Enum(splits.unique().drop_nulls().sort())
        return (splits.cast(names).to_physical().cast(pl.UInt32) + 1).fill_null(0)

    def build_report(self) -> dict[str, int] | None:
        """Count the values that occur in several splits, whose rows are not dropped. None if zero."""
        if self.rows[SPLIT].n_unique() < 2:
            return None
        value_splits = self.rows.select(_VALUE, SPLIT).drop_nulls("value").unique()
        count = value_splits.filter(_VALUE.is_duplicated())["value"].n_unique()
        return {"values_in_several_splits": count} if count else None


def _compute_keys(batch: pa.Table, names: list[str], collapse: bool) -> pl.Series:
    for name in names:
        if collapse:
            batch = with_column(
                batch, name, texts.edit_texts(batch, name, texts.collapse_whitespace).to_arrow()
            )
        values = pl.Series(batch[name])
        if values.dtype == pl.Binary:
            values = values.bin.encode("hex")
        elif values.dtype.is_temporal() or values.dtype.is_decimal():
            values = values.to_physical().cast(pl.String)
        elif values.dtype.is_float():
            values = values.fill_nan(None).cast(pl.String)
        batch = with_column(batch, name, values.to_arrow())
    return keys.compute_row_keys(batch, names)
