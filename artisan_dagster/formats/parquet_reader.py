"""Reads a Parquet file in batches."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from gzip import GzipFile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from artisan_dagster.core.errors import format_names
from artisan_dagster.formats.arrow_types import normalize_field, normalize_table
from artisan_dagster.formats.batches import (
    MAX_BATCH_BYTES,
    ParsedBatch,
    build_empty_batch,
    build_int64_array,
)
from artisan_dagster.formats.decompression import open_decompressed
from artisan_dagster.formats.errors import build_file_error

# The sizes in the footer are those of encoded values, which a dictionary can make far too small.
_MAX_BATCH_ROWS = 2048


@contextmanager
def open_parquet(path: Path, name: str) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file. Errors while opening or reading it become `unreadable_file`."""
    with open_decompressed(path, name) as file, ExitStack() as stack:
        source = str(path)
        if isinstance(file, GzipFile):  # Parquet is read from its end.
            decompressed = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(file, decompressed)
            decompressed.flush()
            source = decompressed.name
        try:
            stream = stack.enter_context(pa.OSFile(source))
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            if duplicates := [n for n, k in Counter(parquet.schema_arrow.names).items() if k > 1]:
                raise build_file_error(
                    name, f"has several columns named {format_names(duplicates)}."
                )
            yield parquet
        except (pa.ArrowException, OSError) as error:
            raise build_file_error(name, f"cannot be read as Parquet: {error}") from None


def get_parquet_schema(parquet: pq.ParquetFile) -> pa.Schema:
    """Return the schema of a file's rows."""
    return pa.schema(map(normalize_field, parquet.schema_arrow))


def iter_row_group(parquet: pq.ParquetFile, group: int) -> Iterator[pa.Table]:
    """Yield one row group as tables of bounded size, with the stored types."""
    metadata = parquet.metadata.row_group(group)
    rows_in_budget = metadata.num_rows * (MAX_BATCH_BYTES // 4) // max(1, metadata.total_byte_size)
    batch_rows = min(max(1, rows_in_budget), _MAX_BATCH_ROWS)
    for batch in parquet.iter_batches(batch_rows, row_groups=[group], use_threads=False):
        yield pa.Table.from_batches([batch])


def iter_parquet_batches(path: Path, name: str) -> Iterator[ParsedBatch]:
    """Yield a file's rows, numbered from 1."""
    with open_parquet(path, name) as parquet:
        yield build_empty_batch(get_parquet_schema(parquet))
        line = 1
        for group in range(parquet.num_row_groups):
            for table in iter_row_group(parquet, group):
                table.validate(full=True)  # The Parquet reader does not validate UTF-8.
                yield ParsedBatch(
                    normalize_table(table),
                    build_int64_array(np.arange(line, line + len(table))),
                    [],
                )
                line += len(table)
