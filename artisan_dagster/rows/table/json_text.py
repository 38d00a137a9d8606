"""Decodes JSON text for operators without `reads_json_text`, and re-encodes their output.

Such an operator receives a string unquoted, and any other value as its JSON.
"""

from typing import Any

import pyarrow as pa

from artisan_dagster.formats.json_marks import (
    Mark,
    decode_json_text,
    encode_json_text,
    get_marks,
    get_text_paths,
    map_at_path,
    set_marks,
)


def decode_table(table: pa.Table) -> pa.Table:
    """Return `table` with the strings in its JSON text unquoted, and the `text` marks removed."""
    for index, field in enumerate(table.schema):
        if paths := get_text_paths(field):
            values = table[index].to_pylist()
            for path in paths:
                values = [map_at_path(value, path, _unquote_string) for value in values]
            marks = [mark for mark in get_marks(field) if mark[0] != "text"]
            table = table.set_column(index, set_marks(field, marks), pa.array(values, field.type))
    return table


def reencode_table(before: pa.Table, after: pa.Table) -> pa.Table:
    """Copy the JSON marks of `before` to the row-aligned `after`, and re-encode its JSON text.

    An unchanged value keeps its type, as does a list or object that still parses as one.
    Any other text becomes a string, even if it parses as a number.
    """
    for index, field in enumerate(after.schema):
        if field.name not in before.column_names:
            continue
        old_field = before.schema.field(field.name)
        field = set_marks(
            field, [mark for mark in get_marks(old_field) if _is_mark_applicable(field.type, mark)]
        )
        if paths := get_text_paths(field):
            old_values, values = before[field.name].to_pylist(), after[index].to_pylist()
            for path in paths:
                values = [
                    _reencode_value(*pair, path) for pair in zip(old_values, values, strict=True)
                ]
            after = after.set_column(index, field, pa.array(values, field.type))
    return after


def _unquote_string(text: str) -> str:
    return str(decode_json_text(text)) if text.startswith('"') else text


def _is_mark_applicable(data_type: pa.DataType, mark: Mark) -> bool:
    for segment in mark[1:]:
        if segment == 0 and pa.types.is_large_list(data_type):
            data_type = data_type.value_type
        elif pa.types.is_struct(data_type) and segment in data_type.names:
            data_type = data_type.field(segment).type
        else:
            return False
    return mark[0] != "text" or data_type == pa.large_string()


def _collect_texts(value: Any, path: Mark) -> list[str]:
    texts: list[str] = []

    def collect_text(text: str) -> str:
        texts.append(text)
        return text

    map_at_path(value, path, collect_text)
    return texts


def _reencode_value(old: Any, new: Any, path: Mark) -> Any:
    old_texts = _collect_texts(old, path)
    aligned_texts = iter(old_texts if len(old_texts) == len(_collect_texts(new, path)) else ())

    def encode_text(text: str) -> str:
        candidates = (
            old_texts if (aligned_text := next(aligned_texts, None)) is None else [aligned_text]
        )
        if unchanged := [old_text for old_text in candidates if _unquote_string(old_text) == text]:
            return unchanged[0]
        container_types = {type(decode_json_text(old_text)) for old_text in candidates} & {
            list,
            dict,
        }
        return text if type(decode_json_text(text)) in container_types else encode_json_text(text)

    return map_at_path(new, path, encode_text)
