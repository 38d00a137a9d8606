"""Writes a row file."""

import gzip
import io
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from artisan_dagster.core.errors import InputError
from artisan_dagster.formats.arrow_casts import cast_column
from artisan_dagster.formats.batches import (
    ParsedBatch,
    build_empty_batch,
    build_int64_array,
    rebatch_rows,
)
from artisan_dagster.formats.delimited.arrow_conversion import format_csv_header, write_csv_rows
from artisan_dagster.formats.json_rows.arrow_conversion import write_json_lines
from artisan_dagster.rows.files.extensions import detect_format

_TEXT_ROWS = 10_000
_GROUP_ROWS = 100_000


def write_rows(batches: Iterable[pa.Table], schema: pa.Schema, path: str | os.PathLike[str]) -> int:
    """Write rows in the format of the extension of `path`, and return the row count.

    The file has the columns of `schema`, which each batch must hold. It appears, or replaces
    an earlier one, only once it is complete. The same rows produce the same bytes.

    Example:
        write_rows([table], table.schema, "out/clean.jsonl.gz")
    """
    file_format = detect_format(os.fspath(path))
    schema = schema.remove_metadata()
    max_rows = _GROUP_ROWS if file_format.kind == "parquet" else _TEXT_ROWS
    pieces = chain([build_empty_batch(schema)], (_cast_batch(batch, schema) for batch in batches))
    tables = (batch.rows for batch in rebatch_rows(pieces, max_rows) if len(batch.rows))
    count = 0
    with _replace_atomically(Path(path), file_format.gzip) as file:
        if file_format.kind == "parquet":
            with pq.ParquetWriter(file, schema, compression="zstd") as writer:
                for table in tables:
                    writer.write_table(table.combine_chunks())
                    count += len(table)
            return count
        array = file_format.extension == ".json"
        if file_format.kind == "csv":
            file.write(format_csv_header(schema.names, file_format.delimiter))
        file.write(b"[" if array else b"")
        for table in tables:
            if file_format.kind == "csv":
                write_csv_rows(table, file_format.delimiter, file)
            elif array:
                write_json_lines(table, lines := io.BytesIO())
                file.write(
                    (b",\n" if count else b"\n") + lines.getvalue()[:-1].replace(b"\n", b",\n")
                )
            else:
                write_json_lines(table, file)
            count += len(table)
        file.write(b"\n]\n" if array else b"")
    return count


def _cast_batch(batch: pa.Table, schema: pa.Schema) -> ParsedBatch:
    rows = pa.Table.from_arrays([cast_column(batch[f.name], f.type) for f in schema], schema=schema)
    return ParsedBatch(rows, build_int64_array(np.zeros(len(rows))), [])


@contextmanager
def _replace_atomically(path: Path, compress: bool) -> Iterator[Any]:
    """Yield a temporary file that atomically replaces `path` if no exception is raised."""
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it exists, and is not a file.")
    target = path.resolve()
    partial = target.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        with open(partial, "wb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            if compress:
                with gzip.GzipFile("", "wb", 4, file, mtime=0) as compressor:
                    yield _Writer(compressor)
            else:
                yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


class _Writer(io.RawIOBase):
    """Hides a gzip file's descriptor, to which Polars would write directly, and its flushes."""

    def __init__(self, file: gzip.GzipFile) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._file.write(data)
