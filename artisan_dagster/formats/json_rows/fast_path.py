"""The fast path: Arrow parses blocks of JSON Lines that match the schema inferred so far.

That is several times faster than creating a dict for each row, and releases the GIL. A block
with a new key, a new type or an error falls back to the Python parser, which reports the cause.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.json

from artisan_dagster.formats.arrow_casts import conform_to_schema
from artisan_dagster.formats.json_shapes import Shape


def parse_with_arrow(block: bytes, shapes: Iterable[Shape], schema: pa.Schema) -> pa.Table | None:
    """Return one row per line of `block`, or None if its values might change `schema`."""
    if not (line_count := _count_object_lines(block)):
        return None
    parser_schema = pa.schema([(field.name, _to_parser_type(field.type)) for field in schema])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block)),
            pyarrow.json.ParseOptions(parser_schema, unexpected_field_behavior="error"),
        )
        table.validate()
    except pa.ArrowInvalid:  # A new or duplicate key, a different type, or invalid JSON.
        return None
    if table.num_rows != line_count:
        return None
    table = conform_to_schema(table, schema)
    return table if all(map(Shape.covers_values, shapes, table.columns, strict=True)) else None


def _count_object_lines(block: bytes) -> int:
    """Count the lines if each is in braces, since Arrow lets an object span or share lines."""
    text = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(text == ord("\n"))
    if not block.startswith(b"{") or not block.endswith(b"\n"):
        return 0
    last_indices = ends - 1 - (text[ends - 1] == ord("\r"))
    braced = (text[last_indices] == ord("}")).all() and (text[ends[:-1] + 1] == ord("{")).all()
    return len(ends) if braced else 0


def _to_parser_type(data_type: pa.DataType) -> pa.DataType:
    """Replace large lists with lists, as Arrow's JSON parser does not support them."""
    if pa.types.is_large_list(data_type):
        return pa.list_(_to_parser_type(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _to_parser_type(field.type)) for field in data_type])
    return data_type
