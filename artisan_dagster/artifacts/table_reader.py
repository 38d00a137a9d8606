"""`read_table`: reads a CSV, TSV or Parquet artifact, file or bytes as columns of Python values.

The CSV modules import NumPy, so they are imported on first use and not at worker start-up.
"""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.typed_tables import (
    convert_to_polars,
    get_recorded_columns,
    read_frame_csv,
    read_parquet_frame,
)
from artisan_dagster.core.errors import InputError
from artisan_dagster.formats.decompression import ByteSource, has_signature, open_decompressed
from artisan_dagster.formats.delimited.lenient_types import infer_column_types
from artisan_dagster.formats.errors import TableWarning, raise_on_malformed
from artisan_dagster.formats.text_decoding import TextFile, WarningHandler

if TYPE_CHECKING:
    from artisan_dagster.formats.delimited.layout import CsvLayout

__all__ = ["TableWarning", "open_table", "read_frame", "read_table"]

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

_PARQUET_SIGNATURE = b"PAR1\x15"
_ENCODING_HINT = "save it as UTF-8, or pass encoding= to read_table"
_MALFORMED_HINT = "Fix the line, or pass delimiter= or skip_lines= to read_table."


class TextTable:
    """A streamed CSV table. Iterating yields its rows, each as wide as `header`."""

    def __init__(self, header: list[str], rows: Iterator[Row]) -> None:
        self.header, self._rows = header, rows

    def __iter__(self) -> Iterator[Row]:
        return self._rows


class _Source(NamedTuple):
    content: ByteSource
    name: str


@contextmanager
def open_table(source: Artifact | ByteSource) -> Iterator[TextTable]:
    """Open `source` as a table of untyped cells, in constant memory and without warnings."""
    resolved = _resolve_source(source)
    if (columns := get_recorded_columns(source)) is None:
        file, layout = _open_csv(resolved, lambda message: None)
        yield TextTable(layout.names, _iter_rows(file, layout))
    else:
        records = _iter_frame_records(TextFile(*resolved, encoding="utf-8"))
        yield TextTable([name for name, *_ in columns], islice(records, 1, None))


def read_frame(source: Artifact) -> Any:
    """Return what `read_table` reads as a Polars frame, with the stored types if there are any."""
    return (
        convert_to_polars(read_table(source))
        if (frame := _read_typed_frame(source)) is None
        else frame
    )


def read_table(
    source: Artifact | bytes | str | os.PathLike[str],
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
    skip_lines: Collection[int] = (),
) -> dict[str, list[Any]]:
    """Read a CSV, TSV or Parquet artifact, file or bytes, and return each column's values by name.

    Parquet, and the artifact of a frame, keep their stored types, unless an option is passed.

    Otherwise the delimiter and encoding are detected. A column is numeric only if all its values
    are numbers, so identifiers such as `007` stay text. Each ambiguity emits a `TableWarning` that
    names the line. `skip_lines` are 1-based.

    Example:
        read_table(b"id;dose\\n007;0,5\\n") == {"id": ["007"], "dose": [0.5]}
    """
    has_options = encoding or delimiter or skip_lines
    if not has_options and (frame := _read_typed_frame(source)) is not None:
        return {column.name: column.to_list() for column in frame}
    from artisan_dagster.formats.delimited.validation import is_totals_row

    if delimiter and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(
            f"delimiter must be one character, and not a quote or a line break: {delimiter!r}."
        )
    messages: list[str] = []
    resolved = _resolve_source(source)
    file, layout = _open_csv(resolved, messages.append, encoding, delimiter, skip_lines)
    rows = list(_iter_rows(file, layout))
    decimal_comma = layout.delimiter != ","
    columns, ambiguities = infer_column_types(layout.names, rows, decimal_comma=decimal_comma)
    for line, problem in sorted(ambiguities):
        file.emit_warning(problem, line)
    if len(rows) > 1 and is_totals_row(rows[-1][1]):
        line = rows[-1][0]
        file.emit_warning(f"it looks like a totals row, which skip_lines=[{line}] leaves out", line)
    for message in messages:
        warnings.warn(message, TableWarning, stacklevel=2)
    return columns


def _resolve_source(source: Artifact | ByteSource) -> _Source:
    if isinstance(source, Artifact):
        content = source.__dict__.get("content")
        return _Source(source._get_file_path() if content is None else content, source.filename)
    return _Source(source, "The table" if isinstance(source, bytes) else os.fspath(source))


def _read_typed_frame(source: Artifact | ByteSource) -> Any:
    """Return a Polars frame if `source` has stored types, and otherwise None."""
    columns, (content, name) = get_recorded_columns(source), _resolve_source(source)
    with open_decompressed(content, name) as stream:
        if columns is not None:
            return read_frame_csv(name, stream, columns)
        is_parquet = name.lower().endswith(".parquet") or has_signature(stream, _PARQUET_SIGNATURE)
        return read_parquet_frame(name, stream) if is_parquet else None


def _open_csv(
    source: _Source,
    on_warning: WarningHandler,
    encoding: str | None = None,
    delimiter: str | None = None,
    skip_lines: Collection[int] = (),
) -> tuple[TextFile, CsvLayout]:
    from artisan_dagster.formats.delimited.layout import detect_layout

    file = TextFile(
        source.content,
        source.name,
        on_warning=on_warning,
        encoding=encoding,
        encoding_hint=_ENCODING_HINT,
        skip_lines=skip_lines,
    )
    default_delimiter = "\t" if source.name.lower().endswith((".tsv", ".tsv.gz")) else ","
    return file, detect_layout(file, default_delimiter, _strip_cells, delimiter)


def _strip_cells(cells: list[str]) -> list[str]:
    return list(map(str.strip, cells))


def _iter_rows(file: TextFile, layout: CsvLayout) -> Iterator[Row]:
    """Yield the rows that have a value, with surrounding whitespace stripped from each cell."""
    from artisan_dagster.formats.delimited.validation import iter_row_blocks

    width = len(layout.names)
    for block in iter_row_blocks(file, layout):
        raise_on_malformed(block.malformed, file.name, _MALFORMED_HINT)
        cells = _strip_cells(block.cells.decode(slice(None)))
        for line, first in zip(block.lines.tolist(), block.first_cells.tolist(), strict=True):
            if any(row := cells[first : first + width]):
                yield line, row


def _iter_frame_records(file: TextFile) -> Iterator[Row]:
    """Yield every record of a frame's CSV, in which a blank line is a row with one null."""
    from artisan_dagster.formats.delimited.tokenizer import iter_records

    for records in iter_records(file, ","):
        cells = records.cells.decode(slice(None))
        for index, line in enumerate(records.lines.tolist()):
            yield line, cells[records.get_cell_slice(index)]
