"""Creates the draft artifacts that a row step outputs for one shard."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from artisan_dagster.artifacts import recent_shards
from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.shards import (
    POSITION,
    RowEventsArtifact,
    RowsArtifact,
    serialize_parquet,
    serialize_view,
    write_parquet,
)
from artisan_dagster.core import identity
from artisan_dagster.rows.api.events import EVENT_COLUMNS
from artisan_dagster.rows.table.columns import SPLIT, with_column

_EVENT_OPTIONS = {
    "use_dictionary": [name for name in EVENT_COLUMNS if "key" not in name],
    "row_group_size": None,
    "compression": "zstd",  # Most of the bytes are hex digits, which LZ4 does not compress.
    "compression_level": 1,
}


def serialize_schema(schema: pa.Schema) -> bytes:
    return bytes(schema.remove_metadata().serialize())


def _draft_shard[S: RowsArtifact](
    artifact_class: type[S], content: bytes | Path, name: str, parent: Artifact, **fields: Any
) -> S:
    return artifact_class.draft(content, name, parents=[parent], extension=".parquet", **fields)


def draft_rows(
    table: pa.Table,
    name: str,
    content_columns: Sequence[str],
    parent: Artifact,
    path: Path,
    *,
    cache_in_memory: bool = True,
) -> RowsArtifact:
    """Write `table` to `path` as a shard. `cache_in_memory` also adds it to `recent_shards`."""
    write_parquet(table := table.replace_schema_metadata().combine_chunks(), path)
    metadata = {"rows": table.num_rows, "content_columns": list(content_columns)}
    schema = serialize_schema(table.schema)
    draft = _draft_shard(RowsArtifact, path, name, parent, metadata=metadata, arrow_schema=schema)
    return _cache_table(draft, table) if cache_in_memory else draft


def _cache_table[S: RowsArtifact](draft: S, table: pa.Table) -> S:
    recent_shards.put_table(
        draft.content_hash or identity.content_hash(draft.read_stored_content()), table
    )
    return draft


def draft_compacted_rows(table: pa.Table, parts: Sequence[RowsArtifact]) -> RowsArtifact:
    """Draft one shard for the rows of `parts`. Its metadata lists them to trace rows to files."""
    first, part_sizes = parts[0], [(part.artifact_id, part.row_count) for part in parts]
    return RowsArtifact.draft(
        serialize_parquet(table),
        first.original_name or "",
        metadata=first.metadata | {"rows": table.num_rows, "parts": part_sizes},
        extension=".parquet",
        arrow_schema=serialize_schema(table.schema),
    )


def draft_view(
    shard: RowsArtifact, positions: pl.Series, splits: pa.ChunkedArray | None
) -> RowsArtifact:
    """Draft a view of `shard` at `positions`, optionally with new `splits`, sharing its bytes."""
    view = shard.read_view()
    if len(positions) < shard.row_count:
        indices = positions.cast(pl.Int64).to_arrow()
        view = view.take(indices) if view.num_columns else pa.table({POSITION: indices})
        view = view if POSITION in view.column_names else view.append_column(POSITION, indices)
    if splits is not None:
        view = set_view_columns(view, {SPLIT: splits})
    stored = Path(shard.external_path) if shard.external_path else shard.read_stored_content()
    return _draft_shard(
        RowsArtifact,
        stored,
        shard.original_name or "",
        shard,
        metadata={"rows": len(positions), "content_columns": shard.metadata["content_columns"]},
        content_hash=shard.content_hash,
        arrow_schema=shard.arrow_schema,
        view=serialize_view(view) if view.num_columns else None,
    )


def set_view_columns(view: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Add or replace `columns` in `view`, which may have no columns yet."""
    if not view.num_columns:
        return pa.table(dict(columns))
    for name, values in columns.items():
        view = with_column(view, name, values)
    return view


def draft_events(
    events: pl.DataFrame,
    name: str,
    parent: Artifact,
    metadata: Mapping[str, Any],
    *,
    cache_in_memory: bool = True,
) -> RowEventsArtifact:
    """Draft a shard's events artifact. `metadata` holds the operator and the row counts."""
    table = events[list(EVENT_COLUMNS)].to_arrow().combine_chunks()
    draft = _draft_shard(
        RowEventsArtifact,
        serialize_parquet(table, **_EVENT_OPTIONS),
        f"{name}_events",
        parent,
        metadata={"rows": table.num_rows, **metadata},
        arrow_schema=serialize_schema(table.schema),
    )
    return _cache_table(draft, table) if cache_in_memory else draft
