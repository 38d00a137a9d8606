"""Streams a dataset-scope operator's input."""

from collections.abc import Iterator

import pyarrow as pa

from artisan_dagster.rows.api.run_context import RunContext


def iter_input_batches(ctx: RunContext, names: list[str]) -> Iterator[pa.Table]:
    """Yield the input columns `names` and report progress. Empty input yields one empty batch."""
    reader, rows_read = ctx.input_reader, 0
    if not reader.num_rows:
        yield reader.read_all(names)
    for batch in reader(names):
        yield batch
        ctx.progress(rows_read := rows_read + batch.num_rows, reader.num_rows)
