"""Traces an artifact's lineage backward to its sources, or forward to its results, within one run."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.records import Persistence, StepRecord
from artisan_dagster.store import lineage
from artisan_dagster.store.frames import match_values
from artisan_dagster.store.run_view import RunView


@dataclass
class TraceNode:
    """A traced artifact. `next` has its parents or children, and `omitted` counts those over the limit."""

    artifact_id: str
    name: str
    artifact_type: str
    step: str | None
    path: str | None = None
    next: list[str] = field(default_factory=list)
    omitted: int = 0


@dataclass
class Trace:
    """The artifacts reachable from `roots`, by id, and the configuration of the steps that output them."""

    run_id: str
    direction: str
    roots: list[str]
    omitted: int
    artifacts: dict[str, TraceNode]
    steps: list[dict[str, Any]]


def _load_edges(view: RunView, ids: pl.Series, forward: bool) -> pl.DataFrame:
    """Return the `source` and `target` ids of one generation, excluding children from other runs."""
    if not forward:
        edges = lineage.find_stored_parents(view.catalog, ids)
        return edges.select(source="artifact_id", target="parent_id")
    edges = lineage.find_stored_children(view.catalog, ids)
    edges = view.locate_artifacts(edges["artifact_id"]).join(
        edges, on="artifact_id", maintain_order="left"
    )
    return edges.select(source="parent_id", target="artifact_id")


def trace_lineage(
    view: RunView,
    item: str,
    *,
    step: int | str | None = None,
    forward: bool = False,
    limit: int | None = 10,
) -> Trace:
    """Trace the artifacts that match `item`, following at most `limit` edges from each."""
    matches = view.find_artifacts(item, step).sort(
        "stream", descending=not forward, maintain_order=True
    )
    starts = matches.filter(pl.int_range(pl.len()).over("stream") < (limit or matches.height))
    frontier = starts["artifact_id"]
    targets_by_source: dict[str, tuple[list[str], int]] = {}
    while len(frontier):
        edges = _load_edges(view, frontier, forward).group_by("source", maintain_order=True)
        followed = edges.agg(pl.col("target").head(limit) if limit else "target", pl.len())
        targets_by_source |= {source: ([], 0) for source in frontier}
        targets_by_source |= {
            source: (targets, edge_count - len(targets))
            for source, targets, edge_count in followed.rows()
        }
        reached = followed["target"].explode().drop_nulls().unique(maintain_order=True)
        frontier = reached.filter(~reached.is_in(list(targets_by_source))).alias("artifact_id")

    ids = pl.Series("artifact_id", list(targets_by_source), pl.String)
    streams = {
        artifact_id: view.created_streams[index]
        for artifact_id, index in view.locate_artifacts(ids).rows()
    }
    descriptions = view.catalog.describe_artifacts(ids, "name", "extension", "artifact_type")
    files = descriptions.filter(artifact_type=ArtifactTypes.FILE_REF)["artifact_id"]
    paths = {record.artifact_id: record.path for record in view.catalog.iter_records(files)}
    nodes = {}
    for artifact_id, name, extension, kind in descriptions.rows():
        step_key = streams[artifact_id].step_key if artifact_id in streams else None
        nodes[artifact_id] = TraceNode(
            artifact_id,
            name + extension,
            kind,
            step_key,
            paths.get(artifact_id),
            *targets_by_source[artifact_id],
        )
    target_ids = {target for targets, _ in targets_by_source.values() for target in targets}
    step_ids = {stream.step_id for stream in streams.values()}
    return Trace(
        run_id=view.run_id,
        direction="forward" if forward else "backward",
        roots=[start for start in starts["artifact_id"] if start not in target_ids],
        omitted=matches.height - starts.height,
        artifacts=nodes,
        steps=list(map(describe_step_config, _include_intermediate_steps(view, step_ids))),
    )


def _include_intermediate_steps(view: RunView, step_ids: set[str]) -> list[StepRecord]:
    """Return the records of `step_ids`, and of upstream composite steps with unstored outputs."""
    pending, included = list(step_ids), set(step_ids)
    while pending:
        for stream in view.records[pending.pop()].wired:
            if stream.fate != Persistence.STORED and stream.step_id not in included:
                included.add(stream.step_id)
                pending.append(stream.step_id)
    ordered = (record for step in view.steps for record in (*view.get_inner_steps(step), step))
    return [record for record in ordered if record.step_id in included]


def describe_step_config(record: StepRecord) -> dict[str, Any]:
    """Return the step's operation, params and code: what determines its outputs besides its inputs."""
    return {
        "step_number": record.step_number,
        "step": record.step_key,
        "operation": record.operation,
        "params": record.params,
        "code_version": record.code_version,
        "code": record.key_parts.get("code", {}),
    }


def find_item_descendants(view: RunView, ids: pl.Series) -> pl.Series:
    """Return `ids` and their descendants, excluding aggregates and anything reached through one."""
    catalog, visited, frontier = view.store.with_held(), ids, ids
    while len(frontier):
        children = lineage.find_stored_children(catalog, frontier)["artifact_id"].unique()
        non_aggregates = catalog.describe_artifacts(children, "aggregate").filter(
            ~pl.col("aggregate")
        )
        frontier = non_aggregates.filter(~match_values("artifact_id", visited))["artifact_id"]
        visited = pl.concat([visited, frontier])
    return visited
