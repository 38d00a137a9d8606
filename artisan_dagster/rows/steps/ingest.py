"""`IngestRows`: reads row files into a table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

import polars as pl
import pyarrow as pa
from pydantic import BaseModel, Field

from artisan_dagster.artifacts.base import Artifact, verify_file_hash
from artisan_dagster.core import identity
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.operations.phases import ExecuteInput
from artisan_dagster.operations.specs import InputSpec
from artisan_dagster.operations.table_operation import FinalizedOutputs, Scheduling
from artisan_dagster.planning.wiring import FILE_ROLE
from artisan_dagster.rows.api.events import DROPPED, NO_EVENTS, Events
from artisan_dagster.rows.api.run_context import BATCH_ROWS
from artisan_dagster.rows.files.reading import ParsedBatch, TypesChangedError, read_rows
from artisan_dagster.rows.steps import drafts
from artisan_dagster.rows.steps.compaction import compact_shards
from artisan_dagster.rows.steps.row_step import ShardDrafts
from artisan_dagster.rows.steps.table_step import ROWS, TableStep
from artisan_dagster.rows.table import columns, keys
from artisan_dagster.rows.table.schema_unification import find_column_name_warnings
from artisan_dagster.rows.validation.invocation import count_rows

_REASON_CODE_BY_EMPTY = {False: "malformed_line", True: "empty_row"}


class IngestRows(TableStep):
    """Read JSONL, CSV and Parquet files, gzipped or not, as one table of keyed rows.

    It takes paths, directories and globs, or artifacts that hold such files. Each file is a unit.

    Example:
        pipeline.run(IngestRows, inputs=["corpus/*.jsonl.gz"], params={"content_columns": ["text"]})
    """

    name = "ingest_rows"
    description = "Read row files as one table, and compute each row's key."
    takes_paths = True

    class InputRole(StrEnum):
        file = FILE_ROLE

    inputs = {FILE_ROLE: InputSpec(materialize=False)}

    class Params(BaseModel):
        content_columns: list[str] = Field(
            default=[], description="The columns that the row key covers."
        )
        on_malformed: Literal["error", "drop"] = Field(
            default="error", description="Fail on a malformed line, or drop it."
        )
        shard_rows: int = Field(
            default=BATCH_ROWS, ge=1, le=1_000_000, description="The maximum row count of a shard."
        )

    params: Params = Params()

    def get_scheduling(self) -> Scheduling:
        return Scheduling(thread_safe=type(self) is IngestRows)

    def execute(self, inputs: ExecuteInput) -> list[ShardDrafts]:
        files = enumerate(inputs.inputs[FILE_ROLE])
        return [
            shard_drafts
            for index, file in files
            for shard_drafts in self._ingest_file(file, inputs.execute_dir / str(index))
        ]

    def finalize_outputs(
        self, inputs: Mapping[str, Sequence[Any]], outputs: Mapping[str, Sequence[Any]]
    ) -> FinalizedOutputs:
        finalized = super().finalize_outputs(inputs, outputs)
        return replace(
            finalized,
            merged=compact_shards(outputs[ROWS], finalized.revised, self.params.shard_rows),
        )

    def _ingest_file(self, file: Artifact, directory: Path) -> list[ShardDrafts]:
        """Write shards while parsing continues. Reparse in the rare case that types change."""
        directory.mkdir()
        with _use_file_path(file, directory) as path:
            try:
                return self._write_shards(file, path, directory, eager=True)
            except TypesChangedError:
                return self._write_shards(file, path, directory, eager=False)

    def _write_shards(
        self, file: Artifact, path: Path, directory: Path, *, eager: bool
    ) -> list[ShardDrafts]:
        params, column_names, warnings = self.params, dict[str, None](), list[str]()

        def enumerate_batches(batches: Iterator[ParsedBatch]) -> Iterator[tuple[int, ParsedBatch]]:
            for index, batch in enumerate(batches):
                column_names.update(dict.fromkeys(batch.rows.column_names))
                yield index, batch

        batches = read_rows(
            path,
            name=file.filename,
            content_columns=params.content_columns,
            batch_rows=params.shard_rows,
            on_malformed=params.on_malformed,
            on_warning=warnings.append,
            eager=eager,
        )
        shard_drafts = list(
            map_in_threads(
                lambda item: self._write_shard(file, directory, *item), enumerate_batches(batches)
            )
        )
        # `warnings` is complete only after the last batch.
        shard_drafts[0][1].metadata["warnings"][:0] = warnings
        keys.check_content_columns(
            list(column_names) or params.content_columns, params.content_columns
        )
        return shard_drafts

    def _write_shard(
        self, file: Artifact, directory: Path, index: int, batch: ParsedBatch
    ) -> ShardDrafts:
        content_columns, name = self.params.content_columns, f"{file.original_name}-{index:05}"
        rows = key_parsed_rows(batch, file.filename, content_columns)
        events = _create_malformed_line_events(batch, file)
        metadata = {
            "operator": self.name,
            "counts": count_rows(events, rows.num_rows + events.height),
            "unnumbered": rows.num_rows,
            "warnings": [] if index else [*find_column_name_warnings(batch.rows, file.filename)],
        }
        return (
            drafts.draft_rows(rows, name, content_columns, file, directory / f"{index}.parquet"),
            drafts.draft_events(events, name, file, metadata),
        )


def key_parsed_rows(batch: ParsedBatch, source: str, content_columns: Sequence[str]) -> pa.Table:
    """Add the system columns to parsed rows. The occurrence stays null until `finalize_table`.

    Previously exported rows keep their split, origin and parent keys.
    """
    rows = columns.widen_types(batch.rows)
    for name in set(rows.column_names) - set(columns.SYSTEM_SCHEMA.names):
        columns.require_new_column((), name)
    if not rows.num_columns:
        rows = pa.table({name: pa.nulls(len(batch.lines)) for name in content_columns})
    system: dict[str, pl.Series | str] = {
        columns.SOURCE_ID: source,
        columns.SOURCE_LOCATOR: pl.Series(batch.lines).cast(pl.String),
    }
    if columns.ORIGIN not in rows.column_names:
        system[columns.ORIGIN] = "source"
    key = (
        keys.compute_row_keys(rows, content_columns)
        if content_columns
        else pl.repeat("", rows.num_rows, eager=True)
    )
    return keys.with_system_columns(rows, key, **system)


def _create_malformed_line_events(batch: ParsedBatch, file: Artifact) -> pl.DataFrame:
    """Return a drop event per malformed line, keyed by its file id, location and text."""
    if not batch.malformed:
        return NO_EVENTS
    lines = pl.DataFrame(
        [
            (
                f"{file.filename}:{malformed.line}",
                malformed.line,
                malformed.error,
                malformed.text,
                malformed.empty,
            )
            for malformed in batch.malformed
        ],
        {
            "place": pl.String,  # This column name is hashed into the stored row key.
            "line": pl.Float64,
            "error": pl.String,
            "text": pl.String,
            "empty": pl.Boolean,
        },
        orient="row",
    )
    return Events(
        DROPPED,
        lines.height,
        row_key=keys.compute_row_keys(
            lines.select("place", "text", file=pl.lit(file.artifact_id)).to_arrow(),
            ["file", "place", "text"],
        ),
        occurrence=0,
        reason_code=lines["empty"].replace_strict(_REASON_CODE_BY_EMPTY, return_dtype=pl.String),
        reason=lines["place"] + ": " + lines["error"],
        statistic_name="line",
        statistic_value=lines["line"],
        statistic_text=lines["text"],
    ).frame


@contextmanager
def _use_file_path(file: Artifact, directory: Path) -> Iterator[Path]:
    """Yield the file's path without a copy, then verify that its hash matches the cache key's."""
    if not file.external_path or file.has_custom_fields:
        yield file.materialize_to(directory)
        return
    yield Path(file.external_path)
    verify_file_hash(file.external_path, identity.file_hash(file.external_path), file.content_hash)
