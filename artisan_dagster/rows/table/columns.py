"""The system columns, and the column checks and conversions that operators share."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from artisan_dagster.core.errors import format_choices
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.arrow_casts import conform_to_schema
from artisan_dagster.rows.files.schema_merging import merge_schemas

PREFIX = "_dw_"
ROW_KEY = "_dw_row_key"
OCCURRENCE = "_dw_occurrence"
SPLIT = "_dw_split"
ORIGIN = "_dw_origin"
SOURCE_ID = "_dw_source_id"
SOURCE_LOCATOR = "_dw_source_locator"
PARENT_KEYS = "_dw_parent_keys"

IDENTITY = [ROW_KEY, OCCURRENCE]
SYSTEM_SCHEMA = pa.schema(
    {
        ROW_KEY: pa.large_string(),
        OCCURRENCE: pa.int32(),
        SPLIT: pa.large_string(),
        ORIGIN: pa.large_string(),
        SOURCE_ID: pa.large_string(),
        SOURCE_LOCATOR: pa.large_string(),
        PARENT_KEYS: pa.large_list(pa.large_string()),
    }
)


def get_user_columns(names: Iterable[str]) -> list[str]:
    """Return the `names` that are not system columns."""
    return [name for name in names if not name.startswith(PREFIX)]


def get_column_role(name: str, content_columns: Sequence[str]) -> str:
    """Return the role of column `name`: `content` (part of the row key), `metadata` or `system`."""
    if name.startswith(PREFIX):
        return "system"
    return "content" if name in content_columns else "metadata"


def require_columns(available: Sequence[str], required: Iterable[str]) -> None:
    """Raise `column_not_found`, with suggestions, if a `required` name is not `available`."""
    for name in required:
        if name not in available:
            user_columns = get_user_columns(available)
            raise OperatorError(
                "column_not_found",
                f"There is no column {name!r}. {format_choices(name, user_columns)}",
                {"column": name, "available": user_columns},
            )


def require_new_column(available: Sequence[str], name: str) -> None:
    """Raise if `name` has the system column prefix or is already in `available`."""
    if name.startswith(PREFIX):
        message = f"The column name {name!r} is reserved: only system columns start with {PREFIX}."
        raise OperatorError("reserved_column", message, {"column": name})
    if name in available:
        message = f"The column {name!r} already exists. Choose another output column name."
        raise OperatorError("output_column_exists", message, {"column": name})


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.large_string(), pa.string(), pa.string_view())


def get_text_column(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return column `name` as `large_string`. A column of the null type is accepted as text."""
    require_columns(table.column_names, [name])
    column = table[name]
    if not (is_text(column.type) or pa.types.is_null(column.type)):
        message = f"The column {name!r} has type {column.type}, but this operator requires text."
        raise OperatorError("column_not_text", message, {"column": name})
    return column if column.type == pa.large_string() else column.cast(pa.large_string())


def with_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Replace column `name` at its current index, or append it."""
    if name not in table.column_names:
        return table.append_column(name, values)
    field = table.schema.field(name).with_type(values.type)
    return table.set_column(table.column_names.index(name), field, values)


def move_system_columns_last(table: pa.Table) -> pa.Table:
    """Reorder the columns so that the system columns are last."""
    names = table.column_names
    return table.select(
        [*get_user_columns(names), *(name for name in SYSTEM_SCHEMA.names if name in names)]
    )


def build_common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Merge `schemas` into one with nullable fields and the system columns last."""
    merged = merge_schemas(schemas)
    names = [
        *get_user_columns(merged.names),
        *(name for name in SYSTEM_SCHEMA.names if name in merged.names),
    ]
    return pa.schema([merged.field(name).with_nullable(True) for name in names])


def widen_types(table: pa.Table) -> pa.Table:
    """Cast strings and lists to their large types, so that equal values have equal types."""
    return conform_to_schema(table, pa.schema(map(_widen_field, table.schema)))


def _widen_field(field: pa.Field) -> pa.Field:
    data_type = field.type
    if is_text(data_type):
        data_type = pa.large_string()
    elif pa.types.is_dictionary(data_type):
        data_type = _widen_field(field.with_type(data_type.value_type)).type
    elif pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        data_type = pa.large_list(_widen_field(data_type.value_field.with_name("item")))
    elif pa.types.is_struct(data_type):
        data_type = pa.struct(map(_widen_field, data_type))
    return field.with_type(data_type).with_nullable(True)
