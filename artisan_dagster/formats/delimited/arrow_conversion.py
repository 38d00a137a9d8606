"""Converts between CSV text and Arrow tables."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.formats.arrow_types import to_json_types
from artisan_dagster.formats.batches import ParsedBatch, build_int64_array
from artisan_dagster.formats.delimited.formula_escaping import unescape_formulas
from artisan_dagster.formats.delimited.layout import detect_layout
from artisan_dagster.formats.delimited.lossless_types import (
    CsvColumnType,
    find_non_canonical_number,
    format_cells,
    format_text_cells,
)
from artisan_dagster.formats.delimited.tokenizer import Indices
from artisan_dagster.formats.delimited.validation import RowBlock, is_totals_row, iter_row_blocks
from artisan_dagster.formats.errors import MalformedLine
from artisan_dagster.formats.text_decoding import TextFile


class TextColumns(NamedTuple):
    """One block of rows: each column's text, and whether any of its non-empty cells is quoted."""

    columns: list[pl.Series]
    has_quoted_text: list[bool]
    lines: Indices
    malformed: list[MalformedLine]


class CsvParser:
    """Parses a CSV file in blocks, and infers the schema of the blocks observed so far."""

    def __init__(
        self, file: TextFile, default_delimiter: str, is_content_column: Callable[[str], bool]
    ) -> None:
        self._file, self._layout = file, detect_layout(file, default_delimiter, _unescape_names)
        self._types = {
            name: CsvColumnType(content=is_content_column(name)) for name in self._layout.names
        }
        self._last_block: TextColumns | None = None

    def iter_blocks(self) -> Iterator[TextColumns]:
        return map(self._build_columns, iter_row_blocks(self._file, self._layout))

    def _build_columns(self, block: RowBlock) -> TextColumns:
        cells, columns, has_quoted_text = block.cells, [], []
        # Cell i is element 2 * i. The odd elements are the separators and quotes between cells.
        offsets = pa.py_buffer(np.column_stack([cells.starts, cells.ends]).ravel())
        buffers = [None, offsets, pa.py_buffer(cells.text)]
        elements = pa.Array.from_buffers(pa.large_string(), 2 * len(cells.starts) - 1, buffers)
        for column_index in range(len(self._types)):
            indices = block.first_cells + column_index
            text, quoted = (
                pl.Series(elements.take(build_int64_array(2 * indices))),
                cells.quoted[indices],
            )
            if self._layout.padded:
                text = text.zip_with(pl.Series(quoted), text.str.strip_chars(" "))
            quoted &= not self._layout.quotes_all
            is_empty = (text == "").to_numpy()
            is_null = is_empty & ~quoted
            columns.append(text.set(pl.Series(is_null), None) if is_null.any() else text)
            has_quoted_text.append(bool((quoted & ~is_empty).any()))
        return TextColumns(columns, has_quoted_text, block.lines, block.malformed)

    def update_schema(self, block: TextColumns) -> None:
        for (name, column_type), column, quoted in zip(
            self._types.items(), block.columns, block.has_quoted_text, strict=True
        ):
            previous = column_type.type_name
            column_type.observe_values(column, quoted=quoted)
            became_text = previous != column_type.type_name == "text" and not column_type.content
            if became_text and (index := find_non_canonical_number(column)) is not None:
                self._file.emit_warning(
                    f"{column[index][:40]!r} is not a number in its plainest form, so the "
                    f"column {name!r} is kept as text",
                    int(block.lines[index]),
                )
        self._last_block = block if len(block.lines) else self._last_block

    def check_end_of_file(self) -> None:
        if (block := self._last_block) and is_totals_row(column[-1] for column in block.columns):
            self._file.emit_warning("it looks like a totals row, but is kept", int(block.lines[-1]))

    def get_schema(self) -> pa.Schema:
        return pa.schema(
            [column_type.build_field(name) for name, column_type in self._types.items()]
        )

    def build_batch(self, block: TextColumns) -> ParsedBatch:
        pairs = zip(self._types.values(), block.columns, strict=True)
        columns = [column_type.build_array(column) for column_type, column in pairs]
        rows = pa.Table.from_arrays(columns, schema=self.get_schema())
        return ParsedBatch(rows, build_int64_array(block.lines), block.malformed)


def _unescape_names(names: list[str]) -> list[str]:
    return (
        pl.DataFrame({"name": names})
        .select(unescape_formulas(pl.col("name")))
        .to_series()
        .to_list()
    )


def format_csv_header(names: list[str], delimiter: str) -> bytes:
    return (delimiter.join(format_text_cells(pl.Series(names))) + "\n").encode() if names else b""


def write_csv_rows(rows: pa.Table, delimiter: str, file: Any) -> None:
    """Write `rows` to `file`, without a header."""
    rows = to_json_types(rows)
    columns = map(format_cells, rows.columns, rows.schema, strict=True)
    frame = pl.DataFrame({str(index): cells for index, cells in enumerate(columns)})
    # A row of only nulls would be read back as an empty row, and dropped.
    all_null = pl.all_horizontal(pl.all().is_null())
    first_cell = pl.when(all_null).then(pl.lit('""')).otherwise(pl.first())
    frame = frame.with_columns(first_cell.alias("0"))
    frame.write_csv(file, include_header=False, separator=delimiter, quote_style="never")
