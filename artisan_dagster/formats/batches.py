"""The batches in which a row file is read, and their size limits."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from artisan_dagster.formats.errors import MalformedLine

MAX_BATCH_BYTES = 32 << 20


class ParsedBatch(NamedTuple):
    """Consecutive rows, the 1-based line on which each starts, and the malformed lines among them."""

    rows: pa.Table
    lines: pa.Int64Array
    malformed: list[MalformedLine]


def build_int64_array(values: Any) -> pa.Int64Array:
    """Make an int64 array. `pa.array` would import pandas."""
    data = np.ascontiguousarray(values, dtype=np.int64)
    return pa.Array.from_buffers(pa.int64(), len(data), [None, pa.py_buffer(data)])


def build_empty_batch(schema: pa.Schema) -> ParsedBatch:
    """Return a batch with `schema` and no rows."""
    columns = [pa.nulls(0, field.type) for field in schema]
    return ParsedBatch(pa.Table.from_arrays(columns, schema=schema), build_int64_array([]), [])


def concat_batches(batches: list[ParsedBatch]) -> ParsedBatch:
    """Concatenate batches that have the same schema."""
    return ParsedBatch(
        pa.concat_tables([batch.rows for batch in batches if batch.rows] or [batches[0].rows]),
        pa.concat_arrays([batch.lines for batch in batches]),
        [line for batch in batches for line in batch.malformed],
    )


def rebatch_rows(batches: Iterable[ParsedBatch], max_rows: int) -> Iterator[ParsedBatch]:
    """Re-split one or more batches at boundaries that depend only on the rows."""
    pending: list[ParsedBatch] = []
    rows = size = malformed_count = 0
    has_yielded = False
    for batch in batches:
        pending.append(batch)
        rows, size = rows + len(batch.rows), size + batch.rows.nbytes
        malformed_count += len(batch.malformed)
        while rows > max_rows or size > MAX_BATCH_BYTES or malformed_count > 100_000:
            head, rest = _split_batch(concat_batches(pending), max_rows)
            yield head
            has_yielded, pending = True, [rest]
            rows, malformed_count = len(rest.rows), len(rest.malformed)
            size = rest.rows.nbytes if rows else 0
    if rows or malformed_count or not has_yielded:
        yield concat_batches(pending)


def _split_batch(batch: ParsedBatch, max_rows: int) -> tuple[ParsedBatch, ParsedBatch]:
    rows, lines, malformed = batch
    count = min(max_rows, len(rows))
    if count > 1 and rows.slice(0, count).nbytes > MAX_BATCH_BYTES:
        matches = bisect_right(range(count), MAX_BATCH_BYTES, key=lambda n: rows.slice(0, n).nbytes)
        count = max(1, matches - 1)
    before = len(malformed)
    if count < len(rows):
        before = bisect_right(malformed, lines[count].as_py(), key=lambda problem: problem.line)
    return (
        ParsedBatch(rows.slice(0, count), lines.slice(0, count), malformed[:before]),
        ParsedBatch(rows.slice(count), lines.slice(count), malformed[before:]),
    )
