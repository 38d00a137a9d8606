"""The `row_events` table: the events of the row steps that succeeded."""

from collections.abc import Iterator, Sequence
from typing import TypeGuard

import polars as pl

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import ArtifactTypes, load_artifact
from artisan_dagster.artifacts.shards import RowEventsArtifact
from artisan_dagster.core.records import MEMORY_BUDGET, StepRecord
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.schemas import SCHEMAS

_SHARDS_PER_BATCH = 20


def get_events_ids(catalog: Catalog, steps: Sequence[StepRecord]) -> pl.Series:
    """Return the ids of the artifacts that contain the events of `steps`."""
    created = (
        s for step in steps for s in step.outputs.values() if s.step_id == step.step_id and s.made
    )
    streams = [s for s in created if s.artifact_type == ArtifactTypes.ROW_EVENTS]
    return pl.concat([to_id_series([]), *map(catalog.read_stream, streams)])


def iter_uncommitted_rows(catalog: Catalog, steps: Sequence[StepRecord]) -> Iterator[pl.DataFrame]:
    """Yield the rows of `steps` that the table lacks. No artifact is split between two frames."""
    if (ids := get_events_ids(catalog, steps)).is_empty():
        return
    first = match_values("events_id", ids) & (pl.col("position") == 0)
    committed = catalog.read("row_events", lambda rows: rows.filter(first).select("events_id"))
    pending: list[pl.DataFrame] = []
    size = 0.0
    uncommitted = catalog.iter_records(ids.filter(~ids.is_in(committed["events_id"].implode())))
    for rows in map_in_threads(
        _build_event_rows, filter(_has_events, map(load_artifact, uncommitted))
    ):
        pending.append(rows)
        if (size := size + rows.estimated_size()) > MEMORY_BUDGET:
            yield pl.concat(pending)
            pending, size = [], 0
    if pending:
        yield pl.concat(pending)


def _has_events(artifact: Artifact) -> TypeGuard[RowEventsArtifact]:
    return isinstance(artifact, RowEventsArtifact) and artifact.row_count > 0


def _build_event_rows(events: RowEventsArtifact) -> pl.DataFrame:
    rows = pl.DataFrame(events.read()).lazy().with_row_index("position")
    named = rows.with_columns(
        events_id=pl.lit(events.artifact_id), operator=pl.lit(events.metadata["operator"])
    )
    return named.cast(SCHEMAS["row_events"]).collect()  # type: ignore[arg-type]


def iter_step_events(
    catalog: Catalog, step: StepRecord, where: pl.Expr | None = None
) -> Iterator[pl.DataFrame]:
    """Yield the events of `step` that match `where`, in input row order, in batches of shards."""
    ids = get_events_ids(catalog, [step]).to_frame("events_id").with_row_index("shard")
    for part in ids.iter_slices(_SHARDS_PER_BATCH) if where is None else [ids]:
        condition = match_values("events_id", part["events_id"]) & (
            True if where is None else where
        )
        events = catalog.read("row_events", lambda rows: rows.filter(condition))  # noqa: B023
        ordered = events.join(part, on="events_id").sort("shard", "position")
        yield ordered.drop("events_id", "shard", "position")
