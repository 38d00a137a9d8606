"""Traverses a frame of edges, as returned by `ArtifactStore.load_provenance_edges_df`."""

import polars as pl

from artisan_dagster.core.errors import InputError
from artisan_dagster.store.frames import match_values

_SOURCE, _TARGET, _TYPE = "source_artifact_id", "target_artifact_id", "target_artifact_type"


def _find_reachable(
    starts: pl.DataFrame, edges: pl.DataFrame, tail: str, head: str
) -> pl.DataFrame:
    """Pair each `start` with every `node` that is reachable from it, nearest first."""
    hops = edges.select(node=tail, following=head)
    frontier = starts.select(start="artifact_id", node="artifact_id").cast(pl.String)
    reachable = frontier.clear()
    while frontier.height:
        joined = frontier.join(hops, on="node", maintain_order="left_right")
        frontier = joined.select("start", node="following").unique(maintain_order=True)
        frontier = frontier.join(reachable, on=["start", "node"], how="anti", maintain_order="left")
        reachable = pl.concat([reachable, frontier])
    return reachable


def walk_forward(
    sources: pl.DataFrame, edges: pl.DataFrame, target_type: str | None = None
) -> pl.DataFrame:
    """Return `source_id` and `target_id` for each descendant of `sources`, at any depth.

    Example:
        edges = store.load_provenance_edges_df(0, 3, include_target_type=True)
        metrics = walk_forward(inputs["passthrough"], edges, "metric")
    """
    reachable = _find_reachable(sources, edges, _SOURCE, _TARGET)
    if target_type is not None:
        if _TYPE not in edges.columns:
            raise InputError("For target_type, load the edges with include_target_type=True.")
        reachable = reachable.filter(
            match_values("node", edges.filter(pl.col(_TYPE) == target_type)[_TARGET])
        )
    return reachable.select(source_id="start", target_id="node")


def walk_backward(
    candidates: pl.DataFrame, targets: pl.DataFrame, edges: pl.DataFrame
) -> pl.DataFrame:
    """Return `candidate_id` and `target_id`: each candidate's nearest ancestor in `targets`.

    A candidate that descends from no target is omitted.
    """
    reachable = _find_reachable(candidates, edges, _TARGET, _SOURCE)
    reachable = reachable.filter(match_values("node", targets["artifact_id"].cast(pl.String)))
    nearest = reachable.unique("start", keep="first", maintain_order=True)
    return nearest.select(candidate_id="start", target_id="node")
