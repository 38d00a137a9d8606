"""Row identity: a key that hashes the content, and an occurrence that numbers duplicates.

The key is the SHA-256 of `SCHEME`, a newline, and the canonical JSON of the content columns, in
UTF-8. Any change to these rules requires a new `SCHEME`.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np
import polars as pl
import polars_hash
import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.arrow_casts import conform_to_schema
from artisan_dagster.rows.table import columns
from artisan_dagster.rows.table.canonical_json import SPACES, encode_canonical_rows, is_plain_text
from artisan_dagster.rows.table.columns import OCCURRENCE, ORIGIN, ROW_KEY, SYSTEM_SCHEMA

SCHEME = "dw.rowkey/v1"

_SAMPLE_ROWS = 100
_CHUNK_BYTES = 2 << 20
"""The chunk size for hashing. Encoding copies text repeatedly; small copies reuse mapped pages."""


def check_content_columns(available: Sequence[str], content_columns: Sequence[str]) -> None:
    if not content_columns:
        user_columns = columns.get_user_columns(available)
        message = (
            f"Set content_columns to the columns that the row key covers, from {user_columns}."
        )
        raise OperatorError("no_content_columns", message)
    for name in content_columns:
        columns.require_new_column((), name)
    columns.require_columns(available, content_columns)


def compute_row_keys(table: pa.Table, content_columns: Sequence[str]) -> pl.Series:
    """Return each row's key. A content column that `table` lacks is treated as null."""
    names = sorted(set(content_columns))
    content = conform_to_schema(
        table,
        pa.schema(
            table.schema.field(name) if name in table.column_names else (name, pa.null())
            for name in names
        ),
    )
    chunk_rows = max(content.num_rows * _CHUNK_BYTES // max(content.nbytes, 1), 1)
    starts = range(0, max(content.num_rows, 1), chunk_rows)
    return pl.concat(
        [_hash_rows(content.slice(start, chunk_rows)) for start in starts], rechunk=True
    )


def _hash_rows(content: pa.Table) -> pl.Series:
    texts = encode_canonical_rows(content, f"{SCHEME}\n").to_frame("text")
    return texts.select(polars_hash.col("text").chash.sha2_256().alias(ROW_KEY)).to_series()


def find_rows_to_rehash(before: pa.Table, after: pa.Table) -> pl.Series:
    """Return a mask of aligned rows whose keys may differ. Trimming text keeps a row's key."""
    if is_plain_text(before) and is_plain_text(after):
        # Comparing costs about a third of hashing, so do it only if a sample shows a saving.
        sample_mask = _diff_trimmed_text(before[:_SAMPLE_ROWS], after[:_SAMPLE_ROWS])
        if sample_mask.sum() < 2 / 3 * len(sample_mask):
            return _diff_trimmed_text(before, after)
    return pl.repeat(True, after.num_rows, eager=True)


def _diff_trimmed_text(before: pa.Table, after: pa.Table) -> pl.Series:
    trimmed = (
        [pc.utf8_trim(texts, SPACES) for texts in pair]
        for pair in zip(before.columns, after.columns, strict=True)
    )
    return reduce(or_, (pl.Series(pc.not_equal(*pair)).fill_null(True) for pair in trimmed))


def truncate_keys(keys: pl.Series) -> pl.Series:
    """Return the first 128 bits of each key as an integer, which takes a fifth of the memory."""
    return keys.str.head(32).str.to_integer(base=16, dtype=pl.UInt128)


def allocate_occurrences(keys: pl.Series, taken: pl.DataFrame | None = None) -> pl.Series:
    """Return, for each of `keys` in order, the lowest occurrence that is not yet in use.

    `taken` has the columns ROW_KEY and OCCURRENCE.
    """
    rows = keys.to_frame(ROW_KEY).with_columns(rank=_rank_duplicates(keys))
    if taken is None or (taken := taken.join(rows, on=ROW_KEY, how="semi")).is_empty():
        return rows["rank"].alias(OCCURRENCE)
    all_keys = pl.concat([rows.select(ROW_KEY), taken.select(ROW_KEY)])
    free = all_keys.with_columns(_rank_duplicates(all_keys[ROW_KEY]).alias(OCCURRENCE)).join(
        taken, on=[ROW_KEY, OCCURRENCE], how="anti", maintain_order="left"
    )
    free = free.with_columns(rank=_rank_duplicates(free[ROW_KEY]))
    return rows.join(free, on=[ROW_KEY, "rank"], how="left", maintain_order="left")[OCCURRENCE]


def _rank_duplicates(keys: pl.Series) -> pl.Series:
    """Count the earlier equal keys of each key. Sorting repeats is much faster than grouping."""
    repeats = (~keys.is_first_distinct()).arg_true()
    rows = pl.DataFrame({"index": repeats, ROW_KEY: keys.gather(repeats)})
    row_index, key = pl.int_range(pl.len(), dtype=pl.Int32), pl.col(ROW_KEY)
    first = pl.when(key.ne_missing(key.shift())).then(row_index).forward_fill()
    indices, rank = rows.sort(ROW_KEY, maintain_order=True).select(
        "index", rank=row_index - first + 1
    )
    return pl.zeros(len(keys), pl.Int32, eager=True).scatter(indices, rank)


def with_system_columns(table: pa.Table, keys: pl.Series, **overrides: pl.Series | str) -> pa.Table:
    """Add the system columns. One that is in neither `overrides` nor `table` is null."""
    values = {ROW_KEY: keys, **overrides}
    for field in SYSTEM_SCHEMA:
        if isinstance(value := values.get(field.name), str):
            value = pl.repeat(value, table.num_rows, eager=True)
        if value is not None:
            column = value.to_arrow()
        elif field.name in table.column_names and field.name != OCCURRENCE:
            column = table[field.name]
        else:
            column = pa.nulls(table.num_rows)
        table = columns.with_column(table, field.name, column.cast(field.type))
    return columns.move_system_columns_last(table)


def assign_identities(table: pa.Table, content_columns: Sequence[str]) -> pa.Table:
    """Add the system columns to `table`, numbering occurrences as if it were a complete table."""
    check_content_columns(table.column_names, content_columns)
    for name in set(table.column_names) - set(SYSTEM_SCHEMA.names):
        columns.require_new_column((), name)
    keys = compute_row_keys(table, content_columns)
    origin = {} if ORIGIN in table.column_names else {ORIGIN: "source"}
    numbered = {OCCURRENCE: allocate_occurrences(keys)}
    return with_system_columns(columns.widen_types(table), keys, **origin, **numbered)


def draw_uniform(rows: pl.DataFrame, *seeds: object) -> np.ndarray:
    """Return a number in [0, 1) per row that depends only on its identity and `seeds`."""
    text = pl.concat_str(pl.lit(repr(seeds)), ROW_KEY, OCCURRENCE, separator=" ")
    hashes = rows.select(text=text).select(polars_hash.col("text").nchash.xxh3_64())
    return np.asarray((hashes.to_series().to_numpy() >> np.uint64(11)) / float(1 << 53))
