"""Finalizes a step's shards as one table: common schema, new occurrences and total row counts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, compress
from typing import Any

import polars as pl

from artisan_dagster.artifacts.shards import RowEventsArtifact, RowsArtifact, serialize_view
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.operations.table_operation import FinalizedOutputs
from artisan_dagster.rows.steps.drafts import serialize_schema, set_view_columns
from artisan_dagster.rows.table import columns, keys
from artisan_dagster.rows.table.columns import IDENTITY, OCCURRENCE, ROW_KEY
from artisan_dagster.rows.table.schema_unification import unify_schemas
from artisan_dagster.rows.validation.invocation import (
    fill_event_occurrences,
    fill_occurrences,
    merge_reports,
)

Revisions = dict[str, dict[str, Any]]

_MAX_WARNINGS = 50


def finalize_table(
    before: Sequence[RowsArtifact],
    rows: Sequence[RowsArtifact],
    events: Sequence[RowEventsArtifact],
) -> FinalizedOutputs:
    """Return the step metadata and the shard revisions. `events[i]` belongs to `rows[i]`."""
    event_metadata = [item.metadata for item in events]
    revised, schema_warnings = _unify_shard_schemas(rows, from_files=not before)
    if any(unnumbered_counts := [item["unnumbered"] for item in event_metadata]):
        for artifact_id, view in _assign_occurrences(before, rows, events, unnumbered_counts):
            revised.setdefault(artifact_id, {})["view"] = view
    report = merge_reports([item.get("report") for item in event_metadata])
    summary = {
        "operator": event_metadata[0]["operator"],
        **sum_counts(item["counts"] for item in event_metadata),
    }
    if warnings := schema_warnings + [
        text for item in event_metadata for text in item.get("warnings", ())
    ]:
        summary["warnings"] = warnings[:_MAX_WARNINGS]
    metadata = {"rows": summary} | ({} if report is None else {"report": report})
    return FinalizedOutputs(metadata=metadata, revised=revised)


def check_single_table(shards: Sequence[RowsArtifact]) -> None:
    """Raise if `shards` differ in schema or content columns, or repeat a row identity."""
    layouts = {(shard.arrow_schema, *shard.metadata["content_columns"]) for shard in shards}
    if (
        len(layouts) > 1
        or pl.concat(map_in_threads(_read_identities, shards)).is_duplicated().any()
    ):
        raise OperatorError(
            "input_not_found",
            "A row step takes one table, but these shards come from several. To concatenate tables, "
            "pass them all to IngestRows or to a recipe, which reassigns their occurrences.",
        )


def sum_counts(counts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    for shard_counts in counts:
        totals.update({name: value for name, value in shard_counts.items() if name != "reasons"})
        reasons.update(shard_counts["reasons"])
    return {**totals, "reasons": dict(reasons.most_common())}


def _unify_shard_schemas(
    rows: Sequence[RowsArtifact], *, from_files: bool
) -> tuple[Revisions, list[str]]:
    """Return revisions that widen each shard to the common schema of the non-empty shards.

    With `from_files`, also return warnings about columns that differ between the files.
    """
    shard_infos = [
        (str(shard.artifact_id), shard.arrow_schema, shard.row_count, shard.original_name or "")
        for shard in rows
    ]
    if len({schema for _, schema, _, _ in shard_infos}) == 1:
        return {}, []
    file_by_schema: dict[bytes, str] = {}
    for _, schema, _, name in [shard for shard in shard_infos if shard[2]] or shard_infos:
        file_by_schema.setdefault(schema, name.rpartition("-")[0])
    schemas = [RowsArtifact(arrow_schema=schema).row_schema for schema in file_by_schema]
    merged, schema_warnings = (
        unify_schemas(schemas, list(file_by_schema.values()))
        if from_files
        else (columns.build_common_schema(schemas), [])
    )
    common = serialize_schema(merged)
    revised = {
        id_: {"arrow_schema": common} for id_, schema, _, _ in shard_infos if schema != common
    }
    return revised, schema_warnings


def _read_identities(shard: RowsArtifact) -> pl.DataFrame:
    frame = pl.DataFrame(shard.read(IDENTITY))
    return frame.with_columns(keys.truncate_keys(frame[ROW_KEY]))


def _assign_occurrences(
    before: Sequence[RowsArtifact],
    rows: Sequence[RowsArtifact],
    events: Sequence[RowEventsArtifact],
    unnumbered_counts: Sequence[int],
) -> Iterable[tuple[str, bytes]]:
    """Allocate each null occurrence in row order, skipping those that `before` uses."""
    output_identities = list(map_in_threads(_read_identities, compress(rows, unnumbered_counts)))
    unnumbered_keys = [
        frame.filter(pl.col(OCCURRENCE).is_null())[ROW_KEY] for frame in output_identities
    ]
    taken = pl.concat(map_in_threads(_read_identities, before)) if before else None
    occurrences = keys.allocate_occurrences(pl.concat(unnumbered_keys), taken)
    starts = [0, *accumulate(map(len, unnumbered_keys))]

    def build_views(
        item: tuple[int, tuple[RowsArtifact, RowEventsArtifact]],
    ) -> list[tuple[str, bytes]]:
        index, (shard, shard_events) = item
        new = occurrences[starts[index] : starts[index + 1]]
        revised = [
            _build_revised_view(
                shard, [fill_occurrences(output_identities[index][OCCURRENCE], new)]
            )
        ]
        if before:
            event_columns = pl.DataFrame(
                shard_events.read(["kind", "occurrence", "new_occurrence"])
            )
            revised.append(
                _build_revised_view(shard_events, fill_event_occurrences(event_columns, new))
            )
        return revised

    pairs = compress(zip(rows, events, strict=True), unnumbered_counts)
    return chain.from_iterable(map_in_threads(build_views, enumerate(pairs)))


def _build_revised_view(shard: RowsArtifact, new: list[pl.Series]) -> tuple[str, bytes]:
    view = set_view_columns(shard.read_view(), {column.name: column.to_arrow() for column in new})
    return str(shard.artifact_id), serialize_view(view)
