"""Draws a uniform sample of a file's rows, for previews."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from artisan_dagster.core.errors import InputError
from artisan_dagster.formats.arrow_types import normalize_table
from artisan_dagster.formats.batches import (
    ParsedBatch,
    build_empty_batch,
    build_int64_array,
    concat_batches,
)
from artisan_dagster.formats.json_rows.arrow_conversion import JsonParser
from artisan_dagster.formats.json_rows.line_index import LineIndex, build_line_index
from artisan_dagster.formats.json_rows.parser import parse_lines
from artisan_dagster.formats.parquet_reader import get_parquet_schema, iter_row_group, open_parquet
from artisan_dagster.rows.files.column_names import rename_content_columns
from artisan_dagster.rows.files.errors import convert_format_errors
from artisan_dagster.rows.files.extensions import detect_format
from artisan_dagster.rows.files.file_version import VersionCheckedFile, get_file_version
from artisan_dagster.rows.files.reading import read_rows, require_file

# A file up to this size is parsed in full, so its sample has the same types as a run.
_SMALL_BYTES = 16 << 20
_DRAWS = 1 << 20


@convert_format_errors()
def sample_rows(
    path: str | os.PathLike[str],
    size: int,
    seed: int,
    *,
    name: str | None = None,
    content_columns: Sequence[str] = (),
) -> tuple[ParsedBatch, int]:
    """Return up to `size` rows in file order, and the number of rows in the file.

    Equal rows and an equal seed give the same sample in every format, and a larger sample holds a
    smaller one. Malformed lines that are parsed are listed in the batch, and do not raise.

    Of a large JSON Lines file only the sampled lines are parsed. The columns and types are then
    those of the sample, and every line that is not blank counts as a row.
    """
    if size < 1:
        raise InputError(f"A sample needs a size of at least 1, not {size}.")
    file, name = require_file(path), name or os.fspath(path)
    content = tuple(content_columns) if detect_format(name).kind == "csv" else ()
    batch, total = _sample_file(file.resolve(), name, get_file_version(file), size, seed, content)
    batch = rename_content_columns(batch, content_columns, VersionCheckedFile(file, name))
    return batch._replace(malformed=list(batch.malformed)), total


def sample_indices(total: int, size: int, seed: int) -> NDArray[np.int64]:
    """Return the sorted 0-based indices that `sample_rows` selects among `total` rows."""
    reservoir, chosen = _Reservoir(size, seed), np.empty(0, np.int64)
    for start in range(0, total, _DRAWS):
        more = np.arange(start, min(total, start + _DRAWS))
        chosen = np.concatenate([chosen, more])[reservoir.add_rows(len(more))]
    return chosen


@lru_cache(maxsize=8)
def _sample_file(
    path: Path, name: str, version: Any, size: int, seed: int, content: tuple[str, ...]
) -> tuple[ParsedBatch, int]:
    file_format = detect_format(name)
    if file_format.kind == "parquet":
        return _sample_parquet(path, name, size, seed)
    large = file_format.kind == "json" and path.stat().st_size > _SMALL_BYTES
    index = build_line_index(path, version) if large else None
    if (
        index is not None
        and (batch := _sample_lines(VersionCheckedFile(path, name), index, size, seed)) is not None
    ):
        return batch, len(index.lines)
    batches = read_rows(path, name=name, content_columns=content, on_malformed="drop")
    return _sample_batches(batches, _Reservoir(size, seed))


class _Reservoir:
    """Assigns each row a random key, and keeps the `size` rows with the smallest keys."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self._random = size, np.random.default_rng(seed % 2**64)
        self._keys = np.empty(0)

    def add_rows(self, count: int) -> NDArray[np.intp]:
        """Return the indices to keep, among the rows kept so far followed by `count` more."""
        keys = np.concatenate([self._keys, self._random.random(count)])
        kept = np.arange(len(keys))
        if len(keys) > self.size:
            kept = np.sort(np.argpartition(keys, self.size)[: self.size])
        self._keys = keys[kept]
        return kept


def _sample_batches(
    batches: Iterable[ParsedBatch], reservoir: _Reservoir
) -> tuple[ParsedBatch, int]:
    sample: list[ParsedBatch] = []
    total = 0
    for batch in batches:
        total += len(batch.rows)
        rows, lines, malformed = concat_batches([*sample, batch])
        kept = build_int64_array(reservoir.add_rows(len(batch.rows)))
        sample = [ParsedBatch(rows.take(kept), lines.take(kept), malformed[: reservoir.size])]
    return sample[0], total


def _sample_lines(
    file: VersionCheckedFile, index: LineIndex, size: int, seed: int
) -> ParsedBatch | None:
    """Parse only the sampled lines. Return None if they are not UTF-8."""
    chosen = sample_indices(len(index.lines), size, seed)
    with open(file.path, "rb", buffering=0) as source:
        ranges = zip(index.lengths[chosen].tolist(), index.offsets[chosen].tolist(), strict=True)
        texts = [os.pread(source.fileno(), length, offset) for length, offset in ranges]
    try:
        (block := b"".join(texts)).decode()
    except UnicodeDecodeError:
        return None
    parser, objects = JsonParser(file), parse_lines(texts, index.lines[chosen].tolist(), block)
    parser.update_schema(objects)
    parser.check_end_of_file()
    return parser.build_batch(objects)


def _sample_parquet(path: Path, name: str, size: int, seed: int) -> tuple[ParsedBatch, int]:
    with open_parquet(path, name) as parquet:
        total = parquet.metadata.num_rows
        chosen = sample_indices(total, size, seed)
        tables, end = [build_empty_batch(get_parquet_schema(parquet)).rows], 0
        for group in range(parquet.num_row_groups):
            start, end = end, end + parquet.metadata.row_group(group).num_rows
            requested = chosen[(start <= chosen) & (chosen < end)] - start
            batches = iter_row_group(parquet, group)
            while len(requested):
                table = next(batches)
                if len(here := requested[requested < len(table)]):
                    tables.append(normalize_table(table).take(build_int64_array(here)))
                requested = requested[len(here) :] - len(table)
        rows = pa.concat_tables(tables).combine_chunks()
        rows.validate(full=True)
    return ParsedBatch(rows, build_int64_array(chosen + 1), []), total
