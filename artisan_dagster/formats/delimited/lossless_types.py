"""The lossless typing policy of `read_rows`, and the formatting of CSV cells."""

from typing import Any

import polars as pl
import pyarrow as pa

from artisan_dagster.formats.delimited.formula_escaping import escape_formulas, unescape_formulas
from artisan_dagster.formats.delimited.layout import NEEDS_QUOTES
from artisan_dagster.formats.json_marks import (
    CSV_CELLS_METADATA,
    MAX_EXACT_FLOAT_INTEGER,
    NOT_JSON,
    encode_compact_json,
    get_marks,
    get_text_paths,
    parse_json,
    restore_json_values,
    set_marks,
)
from artisan_dagster.formats.json_shapes import Shape

_TYPES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "float": pa.float64(),
    "whole": pa.float64(),
    "text": pa.large_string(),
}
_LITERAL = r"^(?:-?[0-9][0-9.e+-]*|true|false|nan|-?inf)$"
_NUMERIC = r"^\s*[-+\x{2212}(]?\d[\d.,\s]*(?:[eE][-+]?\d+)?[-)%]?\s*$"
# JSON parsers ignore it, and it distinguishes exported nested values from text that is JSON.
_NESTED_END = " "


class CsvColumnType:
    """The candidate types that fit all of a column's observed cells, in order of preference.

    The cells of a `content` column are never numbers or booleans.
    """

    def __init__(self, *, content: bool = False) -> None:
        self.content = content
        scalars = [] if content else ["boolean", "integer", "float", "whole"]
        self._candidates = ["null", *scalars, "json", "text"]
        self._shape = Shape()
        self._empty_strings = self._some_literals = False

    @property
    def type_name(self) -> str:
        first = self._candidates[0]
        return "text" if first == "null" and self._empty_strings else first

    def observe_values(self, cells: pl.Series, *, quoted: bool) -> None:
        """Narrow the candidates by `cells`. `quoted` means that quotes mark some as text."""
        filled = cells.filter(cells != "")
        self._empty_strings |= len(filled) < cells.count()
        if len(filled):
            had_type = self._candidates[0] not in ("null", "json", "text")
            allowed = ("json", "text") if quoted else self._candidates
            # Most candidates fail on the first cell, which avoids a pass over the rest.
            self._candidates = [
                type_name
                for type_name in self._candidates
                if type_name in allowed
                and _matches_type(type_name, filled.head(1))
                and _matches_type(type_name, filled)
            ]
            if self._candidates[0] in ("json", "text") and not self._some_literals:
                self._some_literals = had_type or filled.str.contains(_LITERAL).any()
            if "json" in self._candidates:
                self._shape.observe_values(list(map(_parse_nested, filled)))

    def build_field(self, name: str) -> pa.Field:
        if self.type_name == "json":
            return self._shape.build_field(name)
        if self.type_name == "text" and self._some_literals and not self.content:
            return pa.field(name, _TYPES["text"], metadata=CSV_CELLS_METADATA)
        whole = self.type_name == "whole"
        return set_marks(pa.field(name, _TYPES[self.type_name]), [("whole",)] if whole else [])

    def build_array(self, cells: pl.Series) -> pa.Array:
        """Build a column of cells that have been observed."""
        type_name = self.type_name
        if type_name == "null":
            return pa.nulls(len(cells))
        if type_name == "json":
            return self._shape.build_array(
                [_parse_nested(cell) if cell else None for cell in cells]
            )
        if type_name == "text":
            return (
                cells.to_frame("cell")
                .select(unescape_formulas(pl.col("cell")))
                .to_series()
                .to_arrow()
            )
        if type_name == "boolean":
            return (cells.replace("", None) == "true").to_arrow()
        return cells.cast(
            pl.Int64 if type_name == "integer" else pl.Float64, strict=False
        ).to_arrow()


def find_non_canonical_number(cells: pl.Series) -> int | None:
    """Return the index of a cell that keeps a mostly numeric column from being numeric."""
    if (cells.str.contains(_NUMERIC).sum() or 0) * 2 <= cells.count():
        return None
    if cells.str.contains(r"^(?:0[0-9]|[0-9]{19})").any():  # Identifiers.
        return None
    floats = cells.cast(pl.Float64, strict=False)
    plain = [_format_floats(floats, whole=whole).eq_missing(cells) for whole in (False, True)]
    pointed, bare = (~fits & (cells != "") for fits in plain)
    odd = pointed & bare if (pointed & bare).any() else bare & pointed.any()
    return next(iter(odd.arg_true()), None)


def _matches_type(type_name: str, cells: pl.Series) -> bool:
    if type_name == "boolean":
        return cells.is_in(["true", "false"]).all()
    if type_name == "integer":
        return cells.cast(pl.Int64, strict=False).cast(pl.String).eq_missing(cells).all()
    if type_name in ("float", "whole"):
        floats = cells.cast(pl.Float64, strict=False)
        return _format_floats(floats, whole=type_name == "whole").eq_missing(cells).all()
    if type_name == "json":
        return all(_parse_nested(cell) is not NOT_JSON for cell in cells)
    return type_name == "text"


def _parse_nested(cell: str) -> Any:
    """Return the list or object that is exported as exactly `cell`, or else `NOT_JSON`."""
    value = parse_json(cell.removesuffix(_NESTED_END)) if cell[0] in "[{" else NOT_JSON
    return (
        value
        if value is not NOT_JSON and encode_compact_json(value) + _NESTED_END == cell
        else NOT_JSON
    )


def _format_floats(floats: pl.Series, *, whole: bool) -> pl.Series:
    """Format floats as Python's `repr` does, the most common form in CSV files."""
    cells, size = floats.cast(pl.String), floats.abs()
    unlike = (floats.is_nan() | ((size < 1e-4) & (size > 0))).arg_true()
    if len(unlike):
        cells = cells.scatter(unlike, [repr(float(cell)) for cell in cells.gather(unlike)])
    if whole:
        return cells.str.strip_suffix(".0").zip_with(
            (size <= MAX_EXACT_FLOAT_INTEGER).fill_null(True), cells
        )
    return cells


def format_cells(column: pa.ChunkedArray, field: pa.Field) -> pl.Series:
    """Format a column of JSON-compatible types as quoted CSV cells. A null stays null."""
    if pa.types.is_nested(field.type) or get_text_paths(field):
        values = restore_json_values(column, field)
        formatted = [
            v
            if isinstance(v, str | None)
            else encode_compact_json(v) + _NESTED_END * isinstance(v, list | dict)
            for v in values
        ]
        cells = pl.Series(formatted, dtype=pl.String)
        if pa.types.is_nested(field.type):
            return format_text_cells(cells)
    else:
        cells = pl.Series(column)
    if cells.dtype.is_float():
        return _format_floats(cells, whole=("whole",) in get_marks(field))
    if cells.dtype != pl.String:
        return cells.cast(pl.String)
    seen = CsvColumnType()
    seen.observe_values(cells, quoted=False)
    return format_text_cells(cells, quote_all=seen.type_name != "text")


def format_text_cells(cells: pl.Series, *, quote_all: bool = False) -> pl.Series:
    """Quote and escape text so that CSV readers and spreadsheets read it as text."""
    cell = pl.col("cell")
    quoted = '"' + cell.str.replace_all('"', '""', literal=True) + '"'
    return (
        cells.to_frame("cell")
        .select(escape_formulas(cell).alias("cell"))
        .select(pl.when(cell.str.contains(NEEDS_QUOTES) | quote_all).then(quoted).otherwise(cell))
        .to_series()
    )
