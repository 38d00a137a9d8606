"""Reads and edits a row's text, which may be a string, a list of strings, or a list of chat turns."""

from collections.abc import Callable, Sequence

import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.json_marks import Mark, get_text_paths
from artisan_dagster.rows.operators.native.mixed_json import (
    TEXT_FIELDS,
    SeriesTransform,
    decode_mixed,
    edit_mixed,
)
from artisan_dagster.rows.table.canonical_json import SPACES

SPACE = r"[\s\x1c-\x1f]"


def read_column(table: pa.Table, name: str, *, flatten: bool = False) -> pl.Series:
    """Return the column `name` with mixed-type JSON decoded. `flatten` is passed to `decode_mixed`."""
    values, mixed = pl.Series(name, table[name]), get_text_paths(table.schema.field(name))
    if not mixed:
        return values
    return _map_text_leaves(
        values, lambda v, path: decode_mixed(v, flatten=flatten) if path in mixed else v
    )


def contains_text(dtype: object) -> bool:
    """Return whether `dtype` contains text. Null counts: one shard of a text column may be all null."""
    if isinstance(dtype, pl.List):
        return contains_text(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return bool(_get_text_fields(dtype))
    return dtype in (pl.String, pl.Null)


def _get_text_fields(dtype: pl.Struct) -> list[pl.Field]:
    return [f for f in dtype.fields if f.name in TEXT_FIELDS and contains_text(f.dtype)]


def get_text_columns(
    table: pa.Table, column: str | None, content: Sequence[str], *, scalars: bool = False
) -> list[pl.Series]:
    """Return `column`, or if it is None, the `content` columns that contain text.

    With `scalars`, numeric and boolean content columns are cast to text and included.
    """
    columns = [read_column(table, name, flatten=True) for name in ([column] if column else content)]
    columns = list(map(_cast_scalar_to_text, columns)) if scalars and not column else columns
    if text_values := [values for values in columns if contains_text(values.dtype)]:
        return text_values
    name = columns[0].name
    raise OperatorError(
        "column_not_text",
        f"The column {name!r} has type {table[name].type}; expected text, a list of texts, "
        f"or a list of turns with one of the fields {', '.join(TEXT_FIELDS)}.",
        {"column": name},
    )


def _cast_scalar_to_text(values: pl.Series) -> pl.Series:
    if values.dtype.is_numeric() or values.dtype == pl.Boolean:
        return values.cast(pl.String).str.strip_suffix(".0")
    return values


def get_list_columns(
    table: pa.Table, requested: Sequence[str], content: Sequence[str]
) -> list[pl.Series]:
    """Return the `requested` chat columns, or by default the `content` columns that are lists."""
    columns = [pl.Series(name, table[name]) for name in requested or content]
    columns = [v.cast(pl.List(pl.Null)) if v.dtype == pl.Null else v for v in columns]
    non_list_names = [values.name for values in columns if values.dtype != pl.List]
    if non_list_names and (requested or len(non_list_names) == len(columns)):
        name = non_list_names[0]
        message = f"The column {name!r} has type {table[name].type}; expected a list of turns."
        raise OperatorError("column_not_chat", message, {"column": name})
    return [values for values in columns if values.dtype == pl.List]


def flatten_text(values: pl.Series) -> pl.Series:
    """Return one string per row, joining turns with newlines."""
    if values.dtype == pl.String:
        return values
    return values.to_frame().select(_build_flatten_expression(pl.first(), values.dtype)).to_series()


def _build_flatten_expression(values: pl.Expr, dtype: object) -> pl.Expr:
    if isinstance(dtype, pl.List):
        return values.list.eval(_build_flatten_expression(pl.element(), dtype.inner)).list.join(
            "\n"
        )
    if isinstance(dtype, pl.Struct):
        return pl.coalesce(
            _build_flatten_expression(values.struct.field(f.name), f.dtype)
            for f in _get_text_fields(dtype)
        )
    return values.cast(pl.String)


def get_row_text(table: pa.Table, column: str | None, content: Sequence[str]) -> pl.Series:
    """Return each row's text, joining columns with newlines. It is null if all columns are null."""
    texts = [
        flatten_text(values) for values in get_text_columns(table, column, content, scalars=True)
    ]
    if len(texts) == 1:
        return texts[0]
    present = pl.any_horizontal(text.is_not_null() for text in texts)
    joined = pl.concat_str(texts, separator="\n", ignore_nulls=True)
    return pl.select(pl.when(present).then(joined)).to_series()


def edit_texts(table: pa.Table, name: str, edit: SeriesTransform) -> pl.Series:
    """Apply `edit` to each text in the column `name`, preserving nesting and non-text fields."""
    values, mixed = pl.Series(name, table[name]), get_text_paths(table.schema.field(name))
    return _map_text_leaves(
        values, lambda v, path: edit_mixed(v, edit) if path in mixed else edit(v)
    )


def _map_text_leaves(
    values: pl.Series, visit: Callable[[pl.Series, Mark], pl.Series], path: Mark = ()
) -> pl.Series:
    dtype = values.dtype
    if isinstance(dtype, pl.List):
        return edit_items(values, lambda items: _map_text_leaves(items, visit, (*path, 0)))
    if isinstance(dtype, pl.Struct) and (
        names := [field.name for field in _get_text_fields(dtype)]
    ):
        fields = [
            _map_text_leaves(values.struct.field(name), visit, (*path, name)) for name in names
        ]
        return values.to_frame().select(pl.first().struct.with_fields(fields)).to_series()
    return visit(values, path) if dtype == pl.String else values


def edit_items(lists: pl.Series, edit: SeriesTransform) -> pl.Series:
    """Apply `edit` to the flattened items of `lists` in one call, preserving the list offsets."""
    array = lists.rechunk().to_arrow()
    items = edit(pl.Series("item", array.values)).rechunk().to_arrow()
    edited = pa.Array.from_buffers(
        pa.large_list(items.type), len(array), array.buffers()[:2], -1, array.offset, [items]
    )
    return pl.Series(lists.name, edited)


def edit_where(texts: pl.Series, mask: pl.Series, edit: SeriesTransform) -> pl.Series:
    """Apply an expensive `edit` only to the texts where `mask` is true."""
    indices = mask.arg_true()
    return texts.clone().scatter(indices, edit(texts.gather(indices))) if len(indices) else texts


def has_non_ascii(texts: pl.Series) -> pl.Series:
    return texts.str.len_bytes() != texts.str.len_chars()


def collapse_whitespace(texts: pl.Series) -> pl.Series:
    """Trim, and turn each run of whitespace into one space."""
    return texts.str.strip_chars(SPACES).str.replace_all(rf"{SPACE}{{2,}}|[{SPACE}&&[^ ]]", " ")


def is_blank(texts: pl.Series) -> pl.Series:
    """Flag the texts that are null, or contain only whitespace, control and format characters."""
    return ~texts.str.contains(rf"[^{SPACE}\p{{Cc}}\p{{Cf}}]").fill_null(False)
