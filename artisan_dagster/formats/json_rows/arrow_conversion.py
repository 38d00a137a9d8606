"""Converts between JSON objects and Arrow tables."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster.formats.arrow_types import iter_leaves, to_json_types
from artisan_dagster.formats.batches import ParsedBatch, build_int64_array
from artisan_dagster.formats.errors import build_file_error
from artisan_dagster.formats.json_marks import encode_compact_json, get_marks, restore_json_values
from artisan_dagster.formats.json_rows.fast_path import parse_with_arrow
from artisan_dagster.formats.json_rows.parser import ObjectBlock, iter_object_blocks
from artisan_dagster.formats.json_shapes import Shape
from artisan_dagster.formats.text_decoding import TextFile

_MAX_COLUMNS = 2000
_FAST_PATH_ATTEMPTS = 8
"""The Arrow fast path is disabled once its failures exceed its successes by this many."""


class JsonParser:
    """Parses a JSON file in blocks, and infers the schema of the blocks observed so far."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._shapes: dict[str, Shape] = {}
        self._object_count, self._attempts_left = 0, _FAST_PATH_ATTEMPTS

    def iter_blocks(self) -> Iterator[ObjectBlock | ParsedBatch]:
        return iter_object_blocks(self._file, self._try_fast_path)

    def _try_fast_path(self, block: bytes) -> pa.Table | None:
        if not (self._shapes and self._attempts_left):
            return None
        table = parse_with_arrow(block, self._shapes.values(), self.get_schema())
        self._attempts_left += -1 if table is None else 1
        return table

    def update_schema(self, block: ObjectBlock | ParsedBatch) -> None:
        if isinstance(block, ParsedBatch):
            for shape, column in zip(self._shapes.values(), block.rows.columns, strict=True):
                shape.observe_covered(column)
            return
        self._object_count += len(block.values)
        keys = dict.fromkeys(chain.from_iterable(block.values))
        if len(keys.keys() | self._shapes.keys()) > _MAX_COLUMNS:
            raise build_file_error(
                self._file.name,
                f"has over {_MAX_COLUMNS:,} different keys at the top of its objects, and each "
                "would be a column. Make each row an object of its own, with any free-form keys "
                "under one key.",
            )
        for key in keys:
            self._shapes.setdefault(key, Shape()).observe_values(block.get_column(key))

    def check_end_of_file(self) -> None:
        if self._object_count and not self._shapes:
            raise build_file_error(
                self._file.name, "holds only empty objects, so it has no columns."
            )

    def get_schema(self) -> pa.Schema:
        return pa.schema([shape.build_field(key) for key, shape in self._shapes.items()])

    def build_batch(self, block: ObjectBlock | ParsedBatch) -> ParsedBatch:
        if isinstance(block, ParsedBatch):
            return block
        columns = [shape.build_array(block.get_column(key)) for key, shape in self._shapes.items()]
        rows = pa.Table.from_arrays(columns, schema=self.get_schema())
        return ParsedBatch(rows, build_int64_array(block.lines), block.malformed)


def write_json_lines(rows: pa.Table, file: Any) -> None:
    """Write rows as JSON Lines."""
    rows = to_json_types(rows)
    if not any(map(get_marks, rows.schema)) and all(
        map(_has_only_finite_floats, chain(*map(iter_leaves, rows.columns)))
    ):
        pl.DataFrame(rows).write_ndjson(file)
        return
    names, columns = (
        rows.column_names,
        map(restore_json_values, rows.columns, rows.schema, strict=True),
    )
    lines = [
        encode_compact_json(dict(zip(names, row, strict=True)))
        for row in zip(*columns, strict=True)
    ]
    # Text that an operator edited may now encode a lone surrogate, which only an escape can hold.
    file.write("\n".join([*lines, ""]).encode(errors="backslashreplace"))


def _has_only_finite_floats(leaf: pa.Array) -> bool:
    """Return whether Polars writes `leaf` losslessly. It writes NaN and infinity as null."""
    return not pa.types.is_floating(leaf.type) or pc.all(pc.is_finite(leaf)).as_py() is not False
