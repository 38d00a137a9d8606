"""Lossless casts of Arrow columns and tables. Arrow is imported on first use."""

from typing import TYPE_CHECKING, Any

from artisan_dagster.core.errors import InputError
from artisan_dagster.formats.json_marks import reencode_as_text

if TYPE_CHECKING:
    import pyarrow as pa


def cast_column(column: Any, data_type: pa.DataType) -> Any:
    """Cast `column`. Arrow's cast can return an invalid list if it nests the null type."""
    import pyarrow as pa

    if column.type == data_type:
        return column
    cast = column.cast(data_type)
    try:
        cast.validate()
    except pa.ArrowInvalid:
        return pa.array(column.to_pylist(), data_type)
    return cast


def conform_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to `schema`, which is at least as wide. Missing columns are filled with null."""
    import pyarrow as pa

    if table.schema.equals(schema, check_metadata=True):
        return table
    columns, names = [], set(table.column_names)
    for field in schema:
        is_missing = field.name not in names
        if not is_missing and table.schema.field(field.name).equals(field, check_metadata=True):
            columns.append(table[field.name])
            continue
        try:
            column = pa.nulls(table.num_rows, field.type) if is_missing else table[field.name]
            texts = (
                None
                if is_missing
                else reencode_as_text(column, table.schema.field(field.name), field)
            )
            column = column if texts is None else pa.array(texts, field.type)
            columns.append(cast_column(column, field.type))
        except pa.ArrowException as error:
            raise InputError(
                f"Some values of the column {field.name!r} cannot be cast to {field.type}, which "
                f"other rows need. {error}. Use one type for it in every file, such as text."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)
