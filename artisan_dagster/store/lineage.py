"""Traverses the lineage graph breadth-first."""

import polars as pl

from artisan_dagster.storage.delta_table import Query
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import drop_duplicates, match_values, to_id_series

_EDGE = {"artifact_id": pl.String, "parent_id": pl.String}


def find_ancestors(
    catalog: Catalog, ids: pl.Series, stop_at: pl.Series | None = None
) -> pl.DataFrame:
    """Pair each id with itself and with its ancestors: `artifact_id` and `ancestor_id`.

    The traversal passes through discarded intermediates. It does not follow an aggregate's edge,
    or continue above the artifacts in `stop_at`.
    """
    frontier = ids.to_frame("artifact_id").with_columns(ancestor_id="artifact_id")
    generations = [frontier]
    while True:
        if stop_at is not None:
            frontier = frontier.filter(~match_values("ancestor_id", stop_at))
        if frontier.is_empty():
            return drop_duplicates(pl.concat(generations))
        frontier_ids = drop_duplicates(frontier.select("ancestor_id")).to_series()
        edges = catalog.read_parent_edges(frontier_ids).filter(~pl.col("aggregate"))
        if len(generations) > 1:
            edges = frontier.join(edges, left_on="ancestor_id", right_on="artifact_id")
        frontier = drop_duplicates(edges.select("artifact_id", ancestor_id="parent_id"))
        generations.append(frontier)


def _expand_aggregate_edges(catalog: Catalog, edges: pl.DataFrame) -> pl.DataFrame:
    """Replace each aggregate's edge with one to every member of the stream."""
    parts = [edges.filter(~pl.col("aggregate")).select(list(_EDGE))]
    for child, stream in edges.filter("aggregate").select(list(_EDGE)).rows():
        members = catalog.read_stream(stream).to_frame("parent_id")
        parts.append(members.select(pl.lit(child).alias("artifact_id"), "parent_id"))
    return pl.concat(parts)


def find_stored_parents(catalog: Catalog, ids: pl.Series) -> pl.DataFrame:
    """Return `artifact_id` and `parent_id` for each artifact's nearest stored ancestors."""
    edges, generations = (
        _expand_aggregate_edges(catalog, catalog.read_parent_edges(ids)),
        [pl.DataFrame(schema=_EDGE)],
    )
    while edges.height:
        stored = catalog.find_rows("artifacts", "artifact_id", edges["parent_id"].unique())[
            "artifact_id"
        ]
        generations.append(edges.filter(match_values("parent_id", stored)))
        discarded = edges.filter(~match_values("parent_id", stored))
        parent_edges = _expand_aggregate_edges(
            catalog, catalog.read_parent_edges(discarded["parent_id"].unique())
        )
        joined = discarded.join(
            parent_edges, left_on="parent_id", right_on="artifact_id", maintain_order="left_right"
        )
        edges = joined.select("artifact_id", parent_id="parent_id_right").unique(
            maintain_order=True
        )
    return pl.concat(generations).unique(maintain_order=True)


def _read_child_edges(
    catalog: Catalog, table: str, ids: pl.Series, streams: pl.DataFrame
) -> pl.DataFrame:
    parent_ids = pl.concat([ids, streams["stream_id"].unique().alias(ids.name)])

    def query(rows: pl.LazyFrame) -> pl.LazyFrame:
        edges = rows.select("artifact_id", parent_id="parents").explode("parent_id")
        return edges.filter(match_values("parent_id", parent_ids))

    edges = catalog.read(table, query)
    members = streams.select(parent_id="stream_id", member="artifact_id")
    edges = edges.join(members, on="parent_id", how="left")
    return edges.select("artifact_id", parent_id=pl.coalesce("member", "parent_id"))


def find_stored_children(catalog: Catalog, ids: pl.Series) -> pl.DataFrame:
    """Return `artifact_id` and `parent_id` for each artifact's nearest stored descendants."""
    generations = [pl.DataFrame(schema=_EDGE)]
    frontier = ids.to_frame("parent_id").with_columns(via="parent_id")
    aggregated: Query = lambda rows: rows.filter("aggregate").select("parents").explode("parents")  # noqa: E731
    sources = pl.concat([catalog.read(table, aggregated) for table in ("artifacts", "discarded")])
    streams = catalog.find_rows("streams", "stream_id", sources["parents"].unique(), "artifact_id")
    while frontier.height:
        via = to_id_series(frontier["via"].unique())
        memberships = streams.filter(match_values("artifact_id", via))
        stored, discarded = (
            frontier.join(
                _read_child_edges(catalog, table, via, memberships),
                left_on="via",
                right_on="parent_id",
            )
            for table in ("artifacts", "discarded")
        )
        generations.append(stored.select(list(_EDGE)))
        discarded = discarded.filter(~match_values("artifact_id", stored["artifact_id"]))
        frontier = discarded.select("parent_id", via="artifact_id").unique()
    return pl.concat(generations).unique().sort("parent_id", "artifact_id")
