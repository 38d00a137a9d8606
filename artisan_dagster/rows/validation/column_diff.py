"""Compares row-aligned Arrow columns by value, to find the rows that an operator edited."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster.rows.table.columns import IDENTITY, SPLIT


def diff_tables(before: pa.Table, after: pa.Table) -> dict[str, pl.Series]:
    """Return a mask of differing rows per column of `before`, except identity and split columns."""
    nulls = pa.chunked_array([pa.nulls(after.num_rows)])
    return {
        name: diff_column(before[name], after[name] if name in after.column_names else nulls)
        for name in before.column_names
        if name not in (*IDENTITY, SPLIT)
    }


def diff_column(old: pa.ChunkedArray, new: pa.ChunkedArray) -> pl.Series:
    """Return a mask of the rows whose values differ. A wider type alone is not a difference."""
    if old.type == new.type and old.equals(new):
        return pl.Series([False]).new_from_index(0, len(old))
    data_types = (old.type, new.type)
    if any(map(pa.types.is_null, data_types)):
        return pl.Series(pc.or_(old.is_valid(), new.is_valid()))
    if all(map(pa.types.is_struct, data_types)):
        return _diff_structs(old, new)
    if all(map(pa.types.is_large_list, data_types)):
        return _diff_lists(old, new)
    if old.type == new.type and not pa.types.is_nested(old.type):
        return pl.Series(old).ne_missing(pl.Series(new))
    pairs = zip(old.to_pylist(), new.to_pylist(), strict=True)
    return pl.Series(
        [_normalize_value(first) != _normalize_value(second) for first, second in pairs],
        dtype=pl.Boolean,
    )


def _diff_structs(old: pa.ChunkedArray, new: pa.ChunkedArray) -> pl.Series:
    """Compare struct columns, treating a missing field as null."""
    old_fields, new_fields = (
        dict(zip(column.type.names, column.flatten(), strict=True)) for column in (old, new)
    )
    mask = pl.Series(pc.xor(old.is_valid(), new.is_valid()))
    nulls = pa.chunked_array([pa.nulls(len(old))])
    for name in old_fields | new_fields:
        mask |= diff_column(old_fields.get(name, nulls), new_fields.get(name, nulls))
    return mask


def _diff_lists(old: pa.ChunkedArray, new: pa.ChunkedArray) -> pl.Series:
    old_lengths, new_lengths = (pl.Series(pc.list_value_length(column)) for column in (old, new))
    mask = old_lengths.ne_missing(new_lengths)
    if mask.any():
        old, new = (column.filter((~mask).to_arrow()) for column in (old, new))
    item_mask = diff_column(pc.list_flatten(old), pc.list_flatten(new))
    row_indices = np.repeat((~mask).arg_true().to_numpy(), old_lengths.filter(~mask).fill_null(0))
    return mask.scatter(np.unique(row_indices[item_mask.to_numpy()]), True)


def _normalize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_normalize_value, value))
    return (value,) if isinstance(value, bool) else ("NaN",) if value != value else value
