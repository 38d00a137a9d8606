"""Classifies the records below a CSV header as rows, empty rows or malformed lines."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from artisan_dagster.core.errors import format_count
from artisan_dagster.formats.delimited.layout import CsvLayout
from artisan_dagster.formats.delimited.tokenizer import Cells, Indices, Records, iter_records
from artisan_dagster.formats.errors import MalformedLine
from artisan_dagster.formats.text_decoding import TextFile

_TOTALS_LABEL = re.compile(r"(?:grand |sub)?(?:totals?|sum):?\Z", re.IGNORECASE)


class RowBlock(NamedTuple):
    """Untyped rows. Row i starts on line `lines[i]`, and its column j is `first_cells[i] + j`."""

    cells: Cells
    first_cells: Indices
    lines: Indices
    malformed: list[MalformedLine]


def iter_row_blocks(file: TextFile, layout: CsvLayout) -> Iterator[RowBlock]:
    """Yield the rows below the header. A row with too many or too few cells is malformed."""
    for records in iter_records(file, layout.delimiter):
        if len(records.lines):
            yield _validate_records(records, layout)


def is_totals_row(cells: Iterable[str | None]) -> bool:
    """Return whether the first non-empty cell is a label such as "Total"."""
    return bool(_TOTALS_LABEL.match(next(filter(None, cells), "")))


def _validate_records(records: Records, layout: CsvLayout) -> RowBlock:
    cells, first_cells, width = records.cells, records.first_cells, len(layout.names)
    has_value = cells.find_nonblank()
    if not layout.quotes_all:  # Then "" is an empty string, not a missing value.
        has_value |= cells.quoted
    positions = np.arange(1, len(has_value) + 1) - np.repeat(first_cells, records.widths)
    extents = np.maximum.reduceat(positions * has_value, first_cells)
    is_data = (records.lines > layout.header_line) & (width > 0)
    # In a file of one column, a blank line is how an empty row is written.
    is_blank_line = (records.widths == 1) & ~cells.quoted[first_cells] & (width > 1)
    is_row, is_empty = is_data & (extents > 0), is_data & (extents == 0) & ~is_blank_line
    if layout.fenced:
        candidates = np.flatnonzero(extents == 1)
        is_row[candidates] &= np.array(
            [text.strip() != "```" for text in cells.decode(first_cells[candidates])], np.bool_
        )
    is_invalid = (extents > width) | (records.widths < width)
    is_invalid[list(records.errors)] = True
    malformed = [
        records.build_malformed(
            index, records.errors.get(index) or _format_width_error(records.widths[index], layout)
        )
        for index in np.flatnonzero(is_row & is_invalid).tolist()
    ]
    malformed += [
        MalformedLine(line, "the row has no values", "", empty=True)
        for line in records.lines[is_empty].tolist()
    ]
    is_row &= ~is_invalid
    return RowBlock(cells, first_cells[is_row], records.lines[is_row], sorted(malformed))


def _format_width_error(cell_count: int, layout: CsvLayout) -> str:
    cause = repr(layout.delimiter) if cell_count > len(layout.names) else "a line break"
    return (
        f"the row has {format_count(cell_count, 'value')}, but the header on line "
        f"{layout.header_line} has {len(layout.names)}. Quote values that hold {cause}"
    )
