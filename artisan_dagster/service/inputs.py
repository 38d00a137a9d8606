"""Lists, resolves and samples preview inputs: stored tables, and row files under `--folder`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

import polars as pl
import pyarrow as pa

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import ArtisanError, format_choices
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.records import Persistence, Stream
from artisan_dagster.rows.files.extensions import EXTENSIONS
from artisan_dagster.rows.files.file_version import get_file_version
from artisan_dagster.rows.files.reading import read_initial_schema, require_file
from artisan_dagster.rows.files.sampling import sample_indices, sample_rows
from artisan_dagster.rows.steps.ingest import key_parsed_rows
from artisan_dagster.rows.table import columns, keys
from artisan_dagster.rows.table.row_table import RowTable
from artisan_dagster.service import messages as m
from artisan_dagster.service.roots import AllowedRoots
from artisan_dagster.store.layout import Layout
from artisan_dagster.store.store import Store

_LISTING_TIMEOUT_SECONDS = 5
_DEFAULT_CONTENT_COLUMNS = ("text", "content", "messages", "conversations", "prompt", "completion")


@dataclass(frozen=True)
class StoredTable:
    store: Path
    stream: Stream

    def open(self) -> RowTable:
        return RowTable(Store(self.store).catalog, self.stream)


@dataclass(frozen=True)
class SourceFile:
    """A file at the `version` it had when requested. If `content` is None, it is inferred."""

    path: Path
    version: object
    content: tuple[str, ...] | None = None


Source = StoredTable | SourceFile


def _find_latest_tables(store: Path, stream_id: str = "") -> dict[str, Stream]:
    """Map `pipeline/step` to each step's latest table, newest first, filtered by `stream_id`."""
    if not Layout(store).marker.exists():
        return {}
    history = Store(store).history
    predicate = pl.col("outputs").str.contains(stream_id or f'"{ArtifactTypes.ROWS}"', literal=True)
    steps = history.read_columns(
        predicate & history.exclude_deleted(), "step_id", "pipeline", "partition", "step_key"
    )
    latest = steps.unique(["pipeline", "partition", "step_key"], keep="last", maintain_order=True)
    return {
        f"{step.pipeline}/{step.step_key}{f'[{step.partition}]' if step.partition else ''}": stream
        for step in history.get_steps_by_id(latest["step_id"].reverse()).values()
        for stream in step.outputs.values()
        if stream.artifact_type == ArtifactTypes.ROWS
        and stream.count
        and stream.fate == Persistence.STORED
        and stream_id in ("", stream.stream_id)
    }


def _is_stream_id(text: str) -> bool:
    return len(text) == 32 and not text.strip("0123456789abcdef")


def resolve_input(roots: AllowedRoots, requested: m.Input) -> Source:
    """Resolve `requested` to a stored table or a file, without reading its rows."""
    if requested.table_id is None:
        path = require_file(roots.confine_path(requested.source_id or ""))
        roles = requested.column_roles
        content = None if roles is None else tuple(n for n in roles if roles[n] == "content")
        return SourceFile(path, get_file_version(path), content)
    name = requested.table_id
    tables = _find_latest_tables(roots.store, name if _is_stream_id(name) else "")
    if stream := next(iter(tables.values()), None) if _is_stream_id(name) else tables.get(name):
        return StoredTable(roots.store, stream)
    suggestions = format_choices(name, _find_latest_tables(roots.store))
    raise OperatorError("input_not_found", f"The store has no table {name!r}. {suggestions}")


def _infer_content_columns(schema: pa.Schema) -> list[str]:
    names = columns.get_user_columns(schema.names)
    defaults = [name for name in names if name in _DEFAULT_CONTENT_COLUMNS]
    return defaults or [name for name in names if columns.is_text(schema.field(name).type)] or names


@lru_cache(maxsize=4)
def load_sample(source: Source, size: int, seed: int) -> tuple[pa.Table, m.Sample]:
    """Return a seeded sample in input order, with system columns, and its description."""
    if isinstance(source, StoredTable):
        table = source.open()
        total, content, malformed_count = table.num_rows, table.content_columns, 0
        rows = table.take(sample_indices(total, size, seed))
    else:
        content = list(source.content or ())
        if source.content is None:
            content = _infer_content_columns(sample_rows(source.path, size, seed)[0].rows.schema)
        batch, total = sample_rows(source.path, size, seed, content_columns=content)
        keys.check_content_columns(batch.rows.column_names, content)
        rows = key_parsed_rows(batch, source.path.name, content)
        malformed_count = sum(not line.empty for line in batch.malformed)
        occurrences = keys.allocate_occurrences(pl.Series(rows[columns.ROW_KEY]))
        rows = columns.with_column(rows, columns.OCCURRENCE, occurrences.to_arrow())
    return rows, m.Sample(
        rows=rows.num_rows,
        seed=seed,
        total_rows=total,
        content_columns=content,
        malformed_lines=malformed_count,
    )


def _describe_columns(schema: pa.Schema, content: Sequence[str]) -> list[m.Column]:
    return [
        m.Column(
            name=field.name,
            type=str(field.type).replace("large_", ""),
            role="content" if field.name in content else "metadata",
            is_text=columns.is_text(field.type),
        )
        for field in schema
        if not field.name.startswith(columns.PREFIX)
    ]


@lru_cache(maxsize=4 * m.MAX_LISTED_INPUTS)
def _describe_source(source: Source) -> dict[str, object]:
    if isinstance(source, StoredTable):
        table = source.open()
        return {
            "rows": table.num_rows,
            "columns": _describe_columns(table.schema, table.content_columns),
        }
    schema = read_initial_schema(source.path)
    return {"columns": _describe_columns(schema, _infer_content_columns(schema))}


def _iter_candidates(
    roots: AllowedRoots, search: str, kind: str | None
) -> Iterator[tuple[str, m.Input, Stream | None]]:
    by_id = _is_stream_id(search)
    tables = (
        (label, m.Input(table_id=stream.stream_id), stream)
        for label, stream in _find_latest_tables(roots.store, search if by_id else "").items()
    )
    files = (
        (label, m.Input(source_id=str(path)), None)
        for label, path in roots.iter_files()
        if path.name.lower().removesuffix(".gz").endswith(EXTENSIONS) and str(path).isprintable()
    )
    return chain(tables if kind != "file" else (), () if by_id or kind == "table" else files)


def list_inputs(roots: AllowedRoots, search: str, kind: str | None) -> m.Inputs:
    """List inputs whose label contains `search`, or the table with that id, until a timeout."""
    matches: list[m.ListedInput] = []
    deadline = time.monotonic() + _LISTING_TIMEOUT_SECONDS
    for label, reference, stream in _iter_candidates(roots, search, kind):
        if len(matches) == m.MAX_LISTED_INPUTS or time.monotonic() > deadline:
            return m.Inputs(inputs=matches, truncated=True)
        if _is_stream_id(search) or search.casefold() in label.casefold():
            try:
                details = _describe_source(
                    StoredTable(roots.store, stream) if stream else resolve_input(roots, reference)
                )
            except (ArtisanError, OSError) as error:
                details = {"error": str(error)}
            fields = {"kind": "table" if stream else "file", "label": label, "input": reference}
            matches.append(m.ListedInput.model_validate(fields | details))
    return m.Inputs(inputs=matches, truncated=False)
