"""Field metadata (marks) that restores the JSON values that Arrow types cannot represent.

A mark is a kind, then a path into the column: a key for a struct's field, and 0 for a list's items.

- `optional`: some objects lack this key, so a null here is omitted.
- `text`: the values have mixed types. Text that is valid JSON encodes that value, and any other
  text is literal, so text operators still work on a column that is mostly strings.
- `whole`: the integral values among these floats were written without a decimal point.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

Mark = tuple[str | int, ...]
MARKS_KEY = b"artisan.json"
CSV_CELLS_METADATA = {b"artisan.cells": b"1"}
"""Marks a CSV text column in which some cells look numeric, so are not necessarily strings."""
MAX_EXACT_FLOAT_INTEGER = 2**53
NOT_JSON: Any = object()

encode_compact_json = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False
).encode
_VALUE_START = re.compile(r'[-\d"\[{]|true|false|null|NaN|Infinity')
_DECODER = json.JSONDecoder()


def parse_json(text: str) -> Any:
    """Parse `text` as JSON with no surrounding whitespace, or return `NOT_JSON`."""
    if not _VALUE_START.match(text):
        return NOT_JSON
    try:
        value, end = _DECODER.raw_decode(text)
    except ValueError, RecursionError:
        return NOT_JSON
    return value if end == len(text) else NOT_JSON


def encode_json_text(value: Any) -> str:
    """Encode `value` for a path that is marked `text`."""
    return (
        value
        if isinstance(value, str) and parse_json(value) is NOT_JSON
        else encode_compact_json(value)
    )


def get_marks(field: pa.Field) -> list[Mark]:
    """Return a column's marks."""
    return [tuple(mark) for mark in json.loads((field.metadata or {}).get(MARKS_KEY, b"[]"))]


def set_marks(field: pa.Field, marks: Sequence[Mark]) -> pa.Field:
    """Return the field with these marks, and no other metadata."""
    return (
        field.with_metadata({MARKS_KEY: encode_compact_json(marks)})
        if marks
        else field.remove_metadata()
    )


def get_text_paths(field: pa.Field) -> set[Mark]:
    """Return the paths in a column at which the values have mixed types."""
    return {mark[1:] for mark in get_marks(field) if mark[0] == "text"}


def decode_json_text(text: Any) -> Any:
    """Decode a value at a path that is marked `text`."""
    return value if isinstance(text, str) and (value := parse_json(text)) is not NOT_JSON else text


def map_at_path(value: Any, path: Sequence[str | int], transform: Callable[[Any], Any]) -> Any:
    """Apply `transform` to the non-null values at `path`. Objects are mutated."""
    if not path:
        return None if value is None else transform(value)
    if isinstance(value, list) and path[0] == 0:
        return [map_at_path(item, path[1:], transform) for item in value]
    if isinstance(value, dict) and path[0] in value:
        value[path[0]] = map_at_path(value[path[0]], path[1:], transform)
    return value


def restore_json_values(column: Any, field: pa.Field) -> list[Any]:
    """Return a column's original JSON values, with its marks applied."""
    values: list[Any] = column.to_pylist()
    for kind, *path in get_marks(field):
        transform: Callable[[Any], Any] = decode_json_text if kind == "text" else _restore_integer
        if kind == "optional":
            transform = partial(_remove_null_key, path.pop())
        values = [map_at_path(value, path, transform) for value in values]
    return values


def reencode_as_text(column: Any, field: pa.Field, wider: pa.Field) -> list[Any] | None:
    """Return the values encoded as text where `wider` requires it, or None if a cast suffices."""
    if wider.metadata == CSV_CELLS_METADATA and field.type != wider.type:
        return [
            map_at_path(value, (), encode_compact_json)
            for value in restore_json_values(column, field)
        ]
    if (paths := get_text_paths(wider)) <= get_text_paths(field):
        return None
    values = restore_json_values(column, field)
    for path in paths:
        values = [map_at_path(value, path, encode_json_text) for value in values]
    return values


def _restore_integer(value: Any) -> Any:
    is_exact = isinstance(value, float) and abs(value) <= MAX_EXACT_FLOAT_INTEGER
    return int(value) if is_exact and value.is_integer() else value


def _remove_null_key(key: str | int, value: Any) -> Any:
    if isinstance(value, dict) and value.get(key) is None:
        value.pop(key, None)
    return value
