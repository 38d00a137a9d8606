"""Restores the column types that an operator's round trip through pandas or Polars loses."""

import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.validation.column_diff import diff_column


def restore_column_types(before: pa.Table, after: pa.Table) -> pa.Table:
    """Restore the types and JSON marks of `before` in the row-aligned `after`, where only lost.

    pandas converts an integer column with nulls to floats, which rounds large values. A batch with
    no null keeps its integers, so without this a result would depend on the shard size.
    """
    for index, field in enumerate(after.schema):
        if field.name not in before.column_names:
            continue
        old_field, column = before.schema.field(field.name), after[index]
        if field.type != old_field.type and _is_round_trip_type(old_field.type, field.type):
            column = _restore_exact_values(field.name, before[field.name], column)
        if column.type == old_field.type:
            after = after.set_column(index, old_field, column)
    return after


def _is_round_trip_type(old: pa.DataType, new: pa.DataType) -> bool:
    types = pa.types
    if types.is_large_list(old) and types.is_large_list(new):
        return _is_round_trip_type(old.value_type, new.value_type)
    if types.is_struct(old) and types.is_struct(new):
        return old.names == new.names and all(
            _is_round_trip_type(first.type, second.type)
            for first, second in zip(old, new, strict=True)
        )
    became_float = types.is_integer(old) and types.is_float64(new)
    return bool(old == new or types.is_null(new) or became_float)


def _restore_exact_values(name: str, old: pa.ChunkedArray, new: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `new`, with the value of `old` wherever they differ only by rounding."""
    if new.null_count == len(new):
        return pa.chunked_array([pa.nulls(len(new), old.type)])
    try:
        edited = diff_column(old.cast(new.type, safe=False), new)
    except pa.ArrowNotImplementedError:  # A nested field has the null type: no cast to it exists.
        edited = diff_column(old, new)
    if not edited.any():
        return old
    mask = edited.to_arrow()
    for data_type in (old.type, new.type):  # `new.type` is needed if the operator wrote fractions.
        try:
            kept, changed = (
                old.filter(pc.invert(mask)).cast(data_type),
                new.filter(mask).cast(data_type),
            )
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            continue
        indices = (edited.rank("ordinal") - 1).to_arrow()
        return pa.chunked_array([*kept.chunks, *changed.chunks], data_type).take(indices)
    raise OperatorError(
        "column_type_conflict",
        f"The operator converted {name!r} to {new.type}, which cannot represent its other values. "
        "With pandas, use to_pandas(types_mapper=pandas.ArrowDtype).",
        {"column": name},
    )
