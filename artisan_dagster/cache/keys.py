"""Cache keys: one per unit and one per step, from a `CacheKeySpec` digest and the inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from artisan_dagster.core import identity
from artisan_dagster.core.records import Stream
from artisan_dagster.planning.segment import Segment, get_operation
from artisan_dagster.store import frames
from artisan_dagster.store.scope import Scope

_KEY_BLOCK_SIZE = 100_000


@dataclass(frozen=True, kw_only=True)
class UnitLayout:
    """How inputs are split: unit `i` takes the `i`th slice of `unit_size` ids from each column."""

    columns: dict[str, pl.Series]
    """The artifact ids of each input role."""
    item_count: int
    unit_size: int
    has_single_unit: bool
    """There is one unit, which takes every column in full."""
    is_aggregate: bool
    """The outputs' parents are the input streams, and not individual items."""
    associated: pl.DataFrame
    """`parent_id` and `artifact_id` of the children that `with_associated` requests."""

    def select_ids(self, role: str, unit_indexes: pl.Series) -> pl.Series:
        """Return the ids of `role` in the units at `unit_indexes`."""
        ids = self.columns[role]
        units = pl.int_range(len(ids), eager=True) // self.unit_size
        return ids.filter(units.is_in(unit_indexes.implode()))


def compute_unit_keys(spec_digest: str, layout: UnitLayout) -> pl.DataFrame:
    """Return a row per unit: `unit_key`, its index `unit`, and its item count `items`."""
    prefix = identity.compute_digest(
        "roles", spec_digest, list(layout.columns), layout.is_aggregate
    )
    texts = _serialize_unit_inputs(layout)
    keys = [
        pl.Series(
            identity.compute_unit_keys(prefix, texts.slice(start, _KEY_BLOCK_SIZE).to_list()),
            dtype=pl.String,
        )
        for start in range(0, len(texts), _KEY_BLOCK_SIZE)
    ]
    unit = pl.int_range(pl.len(), dtype=pl.Int64)
    items = pl.min_horizontal(layout.item_count - unit * layout.unit_size, layout.unit_size)
    return (
        pl.concat([texts.clear(), *keys], rechunk=True)
        .to_frame("unit_key")
        .with_columns(unit=unit, items=items)
    )


def _serialize_unit_inputs(layout: UnitLayout) -> pl.Series:
    """Return a string per unit that lists its input ids by role and index."""
    columns = list(layout.columns.values())
    if layout.associated.height:
        children = layout.associated.group_by("parent_id").agg(
            children=pl.col("artifact_id").str.join("+")
        )
        columns = [
            ids.to_frame("parent_id")
            .join(children, on="parent_id", how="left", maintain_order="left")
            .select(pl.concat_str("parent_id", "children", separator="+", ignore_nulls=True))
            .to_series()
            for ids in columns
        ]
    if layout.has_single_unit:
        return pl.Series(["|".join(map(frames.compute_stream_id, columns))])
    groups = pl.DataFrame({str(index): ids for index, ids in enumerate(columns)})
    texts = groups.select(text=pl.concat_str(pl.all(), separator=","))
    if layout.unit_size > 1:
        batch = pl.int_range(pl.len()) // layout.unit_size
        texts = texts.group_by(batch=batch, maintain_order=True).agg(pl.col("text").str.join(";"))
    return texts["text"]


def compute_step_keys(
    spec_digest: str, segment: Segment, streams: Mapping[str, Sequence[Stream]], scope: Scope
) -> list[str]:
    """Return a key per step of `segment`, which covers all of its items.

    It depends on the ids of the input `streams` and not on their members, so it costs nothing per
    item.
    """
    head = segment.steps[0]
    operation = get_operation(head)
    wired = [(role, [stream.stream_id for stream in pooled]) for role, pooled in streams.items()]
    implicit = [stream.stream_id for stream in scope.implicit] if head.implicit else []
    batching = (
        operation.execution.batch_size,
        operation.independent_items,
        operation.independent_input_streams,
    )
    persistence = list(segment.port_persistence.items())
    # Whether several roles are aligned also depends on the streams that they derive from.
    upstream = sorted(stream.stream_id for stream in scope.streams) if len(wired) > 1 else []
    parts = (spec_digest, wired, implicit, batching, str(operation.group_by), persistence, upstream)
    return [identity.compute_digest("whole", *parts, index) for index in range(len(segment.steps))]
