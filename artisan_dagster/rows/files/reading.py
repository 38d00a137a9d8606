"""Reads a row file in batches."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import pyarrow as pa

from artisan_dagster.artifacts.shards import normalize_column_name
from artisan_dagster.core.errors import InputError, MissingFileError, format_choices
from artisan_dagster.formats.batches import ParsedBatch, build_empty_batch, rebatch_rows
from artisan_dagster.formats.delimited.arrow_conversion import CsvParser
from artisan_dagster.formats.errors import raise_on_malformed
from artisan_dagster.formats.json_rows.arrow_conversion import JsonParser
from artisan_dagster.formats.parquet_reader import (
    get_parquet_schema,
    iter_parquet_batches,
    open_parquet,
)
from artisan_dagster.formats.text_decoding import TextFile, WarningHandler
from artisan_dagster.rows.files.column_names import rename_content_columns
from artisan_dagster.rows.files.errors import convert_format_errors
from artisan_dagster.rows.files.extensions import Format, detect_format
from artisan_dagster.rows.files.file_version import VersionCheckedFile

__all__ = ["ParsedBatch", "TypesChangedError", "read_initial_schema", "read_rows", "require_file"]

_MAX_BUFFERED_BYTES = 192 << 20
_HEAD_BYTES = 256 << 10
# CSV has a fixed cost per column and block, while JSON is fastest on blocks that fit the CPU cache.
_BLOCK_BYTES = {"json": 1 << 20, "csv": 4 << 20}
_MALFORMED_HINT = 'Fix the line, or set on_malformed="drop" (--on-malformed drop).'


class TypesChangedError(Exception):
    """A later row changed the schema of the batches that `eager=True` has already yielded."""


class _TextParser(Protocol):
    """A parser of a text format. Its schema is final once `update_schema` has seen every block."""

    def iter_blocks(self) -> Iterator[Any]: ...
    def update_schema(self, block: Any) -> None: ...
    def check_end_of_file(self) -> None: ...
    def get_schema(self) -> pa.Schema: ...
    def build_batch(self, block: Any) -> ParsedBatch: ...


@convert_format_errors()
def read_rows(
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    content_columns: Sequence[str] = (),
    batch_rows: int = 10_000,
    on_malformed: Literal["error", "drop"] = "error",
    on_warning: WarningHandler | None = None,
    eager: bool = False,
) -> Iterator[ParsedBatch]:
    """Read JSON Lines, JSON, CSV, TSV or Parquet, optionally gzipped, in bounded memory.

    The extension of `name`, which defaults to `path`, selects the format. Every batch has the same
    schema, and at most `batch_rows` rows and about 32 MB. A file with no rows yields one empty
    batch. A malformed line raises `malformed_line` before the first batch or, with
    `on_malformed="drop"`, is listed in its batch. Each guess, such as a title line or an encoding,
    is passed to `on_warning`, or by default emitted as a `TableWarning`. `content_columns` are
    matched case-insensitively, and in CSV they are always text.

    With `eager`, batches are yielded as they are parsed, before any later error or warning. If a
    later row changes the schema, `TypesChangedError` is raised: read again with `eager=False`.

    Example:
        for rows, lines, malformed in read_rows("corpus.jsonl.gz", on_malformed="drop"): ...
    """
    if on_malformed not in ("error", "drop"):
        valid = format_choices(on_malformed, ["error", "drop"])
        raise InputError(f"on_malformed cannot be {on_malformed!r}. {valid}")
    if batch_rows < 1:
        raise InputError(f"batch_rows must be at least 1, not {batch_rows}.")
    path, name = require_file(path), name or os.fspath(path)
    file_format = detect_format(name)
    file = VersionCheckedFile(path, name, _BLOCK_BYTES.get(file_format.kind, 0), on_warning)
    if file_format.kind == "parquet":
        batches = iter_parquet_batches(path, name)
    else:
        parser = _create_parser(file, file_format, content_columns)
        blocks = _scan_blocks(parser, name, strict=on_malformed == "error")
        batches = (_iter_eager_batches if eager else _iter_buffered_batches)(parser, blocks)

    def iter_batches() -> Iterator[ParsedBatch]:
        with convert_format_errors():
            for batch in rebatch_rows(batches, batch_rows):
                yield rename_content_columns(batch, content_columns, file)

    return iter_batches()


@convert_format_errors()
def read_initial_schema(path: str | os.PathLike[str], *, name: str | None = None) -> pa.Schema:
    """Return the schema of the file's first block. Later rows may add columns or widen types."""
    path, name = require_file(path), name or os.fspath(path)
    file_format = detect_format(name)
    if file_format.kind == "parquet":
        with open_parquet(path, name) as parquet:
            return get_parquet_schema(parquet)
    file = VersionCheckedFile(path, name, _HEAD_BYTES, lambda message: None)
    parser = _create_parser(file, file_format)
    for block in parser.iter_blocks():
        parser.update_schema(block)
        if len(block.lines) or block.malformed:
            break
    return parser.get_schema()


def require_file(path: str | os.PathLike[str]) -> Path:
    """Return `path` as a `Path`, or raise `MissingFileError` if it is not a regular file."""
    if not (file := Path(path)).is_file():
        raise MissingFileError(f"{file} {'is not a file' if file.exists() else 'does not exist'}.")
    return file


def _create_parser(
    file: TextFile, file_format: Format, content_columns: Sequence[str] = ()
) -> _TextParser:
    if file_format.kind == "json":
        return JsonParser(file)
    content_keys = set(map(normalize_column_name, content_columns))
    return CsvParser(
        file, file_format.delimiter, lambda name: normalize_column_name(name) in content_keys
    )


def _scan_blocks(parser: _TextParser, name: str, *, strict: bool) -> Iterator[Any]:
    """Yield each block after updating the schema with it. If `strict`, a malformed line raises."""
    for block in parser.iter_blocks():
        if strict:
            raise_on_malformed(block.malformed, name, _MALFORMED_HINT)
        parser.update_schema(block)
        yield block
    parser.check_end_of_file()


def _iter_eager_batches(parser: _TextParser, blocks: Iterator[Any]) -> Iterator[ParsedBatch]:
    initial_schema = None
    for block in blocks:
        initial_schema = parser.get_schema() if initial_schema is None else initial_schema
        if not parser.get_schema().equals(initial_schema, check_metadata=True):
            raise TypesChangedError
        yield parser.build_batch(block)
    if initial_schema is None:
        yield build_empty_batch(parser.get_schema())


def _iter_buffered_batches(parser: _TextParser, blocks: Iterator[Any]) -> Iterator[ParsedBatch]:
    """Infer the schema from the entire file, then yield its batches.

    The first pass buffers batches optimistically. A second pass parses again those whose schema
    is stale, and those beyond `_MAX_BUFFERED_BYTES`.
    """
    buffered: deque[ParsedBatch] = deque()
    buffered_bytes, all_buffered = 0, True
    for block in blocks:
        if all_buffered := all_buffered and buffered_bytes < _MAX_BUFFERED_BYTES:
            batch = parser.build_batch(block)
            buffered.append(batch)
            buffered_bytes += batch.rows.nbytes + sum(200 + len(m.text) for m in batch.malformed)
    schema = parser.get_schema()
    yield build_empty_batch(schema)

    def has_final_schema(batch: ParsedBatch) -> bool:
        return bool(batch.rows.schema.equals(schema, check_metadata=True))

    # Both passes have the same block boundaries, so the second can stop after the last stale batch.
    stale_count = sum(not has_final_schema(batch) for batch in buffered)
    if stale_count or not all_buffered:
        for block in parser.iter_blocks():
            if buffered and has_final_schema(batch := buffered.popleft()):
                yield batch
                continue
            yield parser.build_batch(block)
            if (stale_count := stale_count - 1) == 0 and all_buffered:
                break
    while buffered:
        yield buffered.popleft()
