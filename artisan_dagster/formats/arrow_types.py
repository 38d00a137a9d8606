"""Normalizes Arrow types to those that rows use, and to those that JSON can represent."""

from collections.abc import Callable, Iterator

import polars as pl
import pyarrow as pa
from pyarrow import types

from artisan_dagster.formats.arrow_casts import cast_column
from artisan_dagster.formats.json_marks import get_marks, set_marks

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def normalize_field(field: pa.Field) -> pa.Field:
    """Return `field` as rows store it: nullable, with large strings and lists, no dictionary."""
    return set_marks(pa.field(field.name, _normalize_type(field.type)), get_marks(field))


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    if isinstance(data_type, pa.BaseExtensionType):
        return _normalize_type(data_type.storage_type)
    if types.is_dictionary(data_type):
        return _normalize_type(data_type.value_type)
    if types.is_string(data_type) or types.is_string_view(data_type):
        return pa.large_string()
    if (
        types.is_binary(data_type)
        or types.is_binary_view(data_type)
        or types.is_fixed_size_binary(data_type)
    ):
        return pa.large_binary()
    if isinstance(data_type, _LISTS):
        return pa.large_list(_normalize_type(data_type.value_type))
    if types.is_map(data_type):
        entry = pa.struct([("key", data_type.key_type), ("value", data_type.item_type)])
        return pa.large_list(_normalize_type(entry))
    if types.is_struct(data_type):
        return pa.struct([(field.name, _normalize_type(field.type)) for field in data_type])
    return pa.float32() if types.is_float16(data_type) else data_type


def normalize_table(table: pa.Table) -> pa.Table:
    """Cast a table to the types that rows use."""
    schema = pa.schema(map(normalize_field, table.schema))
    columns = list(map(cast_column, table.columns, schema.types, strict=True))
    return pa.Table.from_arrays(columns, schema=schema)


def iter_leaves(column: pa.Array | pa.ChunkedArray) -> Iterator[pa.Array]:
    """Yield the flat arrays inside a column."""
    for array in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        if types.is_struct(array.type):
            for field in array.flatten():
                yield from iter_leaves(field)
        elif types.is_large_list(array.type):
            yield from iter_leaves(array.flatten())
        else:
            yield array


def to_json_types(table: pa.Table) -> pa.Table:
    """Convert non-JSON types to text: times to ISO 8601, decimals, and bytes to Base64."""
    table = normalize_table(table)
    for index, field in enumerate(table.schema):
        if not is_json_compatible(field.type):
            column = _map_leaves(table.column(index).combine_chunks(), _format_leaf)
            table = table.set_column(index, field.with_type(column.type), column)
    return table


def is_json_compatible(data_type: pa.DataType) -> bool:
    """Return whether JSON can represent every leaf type of `data_type`."""
    return all(_is_json_scalar(leaf.type) for leaf in iter_leaves(pa.nulls(0, data_type)))


def _is_json_scalar(data_type: pa.DataType) -> bool:
    return not (
        types.is_temporal(data_type)
        or types.is_decimal(data_type)
        or types.is_large_binary(data_type)
    )


def _format_leaf(leaf: pa.Array) -> pa.Array:
    if _is_json_scalar(leaf.type):
        return leaf
    if types.is_decimal(leaf.type):
        return leaf.cast(pa.large_string())
    values = pl.Series(leaf)
    binary = values.dtype == pl.Binary
    return (values.bin.encode("base64") if binary else values.dt.to_string("iso:strict")).to_arrow()


def _map_leaves(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if types.is_struct(array.type):
        fields = [_map_leaves(field, change) for field in array.flatten()]
        return pa.StructArray.from_arrays(fields, names=array.type.names, mask=array.is_null())
    if types.is_large_list(array.type):
        array = pa.concat_arrays([array])  # Offsets that start at zero.
        items = _map_leaves(array.values, change)
        return pa.LargeListArray.from_arrays(array.offsets, items, mask=array.is_null())
    return change(array)
