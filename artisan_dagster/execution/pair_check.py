"""Detects roles from separate sources whose items are not aligned by index."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import polars as pl

from artisan_dagster.core.records import StepRecord, Stream
from artisan_dagster.execution.inputs import StepInputs
from artisan_dagster.execution.pair_names import compare_names
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import to_id_series
from artisan_dagster.store.lineage import find_ancestors


class Mismatch(NamedTuple):
    """The index of a pair whose items do not belong together, and the evidence."""

    pair_index: int
    reason: str


@dataclass(frozen=True, eq=False)
class Origin:
    """A sequence of artifacts, `ids`, in which each item of a role has exactly one ancestor.

    `indexes` has the index in `ids` of each item's ancestor. An item is its own ancestor.
    """

    catalog: Catalog
    ids: pl.Series
    indexes: pl.Series

    @cached_property
    def used_count(self) -> int:
        return self.indexes.n_unique()

    @property
    def is_one_to_one(self) -> bool:
        return self.used_count == len(self.indexes)

    @cached_property
    def names(self) -> pl.Series:
        """The name of each of `ids`. That of a discarded intermediate is empty."""
        return self._align_column(
            self.catalog.find_rows("artifacts", "artifact_id", self.ids, "name"), "name"
        )

    @cached_property
    def qualified_names(self) -> pl.Series:
        """`names`, with the directories of ingested files if the names alone are not unique."""
        if self.names.is_unique().all():
            return self.names
        locations = self.catalog.find_rows("locations", "artifact_id", self.ids, "path", "seen_at")
        latest = locations.sort("seen_at").unique("artifact_id", keep="last")
        return self._align_column(latest, "path").str.replace("[^/]*$", "") + self.names

    def _align_column(self, rows: pl.DataFrame, column: str) -> pl.Series:
        ids = self.ids.to_frame("artifact_id")
        joined = ids.join(rows, on="artifact_id", how="left", maintain_order="left")
        return joined[column].fill_null("")


class RoleLineage:
    """The upstream streams of one input role, and its items' indexes in them."""

    def __init__(self, inputs: StepInputs, role: str) -> None:
        self.role = role
        self.catalog, self.ids, self.wired_streams = (
            inputs.catalog,
            inputs.ids[role],
            inputs.streams[role],
        )
        self._records: Mapping[str, StepRecord] = inputs.scope.history.find_upstream_steps(
            self.wired_streams
        )
        self._origins: dict[tuple[str, ...], Origin | None] = {}
        self.own_origin = Origin(self.catalog, self.ids, pl.int_range(len(self.ids), eager=True))

    @cached_property
    def streams(self) -> list[Stream]:
        """The non-empty streams that the role derives from, each after its own inputs."""
        ordered: dict[Stream, None] = {}
        stack = [(stream, False) for stream in reversed(self.wired_streams)]
        while stack:
            stream, is_expanded = stack.pop()
            if is_expanded:
                ordered[stream] = None
            elif stream.count and stream not in ordered:
                stack += [(stream, True), *((s, False) for s in reversed(self._get_inputs(stream)))]
        return list(ordered)

    @cached_property
    def ancestors(self) -> pl.DataFrame:
        return find_ancestors(self.catalog, self.ids)

    @cached_property
    def root_streams(self) -> list[Stream]:
        """The `streams` with no inputs: files, ids or a generator's outputs."""
        return [stream for stream in self.streams if not self._get_inputs(stream)]

    @cached_property
    def sources(self) -> list[Origin]:
        """The origins among `root_streams`, each alone or all concatenated."""
        roots = self.root_streams
        candidates = [roots, *([root] for root in roots if len(roots) > 1)]
        return list(filter(None, map(self._find_origin, candidates)))

    @property
    def main_source(self) -> Origin | None:
        """The source that distinguishes the most items, and so not a shared reference file."""
        return max(self.sources, key=lambda source: source.used_count, default=None)

    @cached_property
    def origins(self) -> list[Origin]:
        """`sources`, then every other origin in dependency order."""
        others = filter(None, (self._find_origin([stream]) for stream in self.streams))
        return list(dict.fromkeys([*self.sources, *others]))

    @property
    def preserves_indexes(self) -> bool:
        """Whether no upstream step can have dropped or reordered an item."""
        failed = any(record.failed_count for record in self._records.values())
        return not failed and all(s.made and s.count == len(self.ids) for s in self.streams)

    def is_loss_from_failures(self, origin: Origin) -> bool:
        """Return whether upstream failures account for the members of `origin` that have no item."""
        failed_count = sum(record.failed_count for record in self._records.values())
        return len(origin.ids) - origin.used_count <= failed_count

    def find_failed_step(self, artifact_id: str) -> str | None:
        """Return the name of an upstream step that failed on `artifact_id` or on a descendant."""
        for record in self._records.values():
            failures = self.catalog.read_failures([record.step_id]) if record.failed_count else []
            failed_ids = to_id_series(id_ for failure in failures for id_ in failure.artifact_ids)
            if failures and artifact_id in find_ancestors(self.catalog, failed_ids)["ancestor_id"]:
                return record.step_name
        return None

    def _get_inputs(self, stream: Stream) -> list[Stream]:
        return self._records[stream.step_id].wired if stream.step_id in self._records else []

    def _find_origin(self, streams: Sequence[Stream]) -> Origin | None:
        key = tuple(dict.fromkeys(stream.stream_id for stream in streams))
        if key not in self._origins:
            ids = pl.concat(map(self.catalog.read_stream, streams))
            ids = ids.unique(maintain_order=True) if len(streams) > 1 else ids
            links = self.ancestors.join(
                ids.to_frame("ancestor_id").with_row_index(), on="ancestor_id"
            )
            indexes = self.ids.to_frame("artifact_id").join(
                links, on="artifact_id", how="left", maintain_order="left"
            )["index"]
            is_origin = len(indexes) == len(self.ids) and not indexes.has_nulls()
            self._origins[key] = Origin(self.catalog, ids, indexes) if is_origin else None
        return self._origins[key]


def find_mismatch(left: RoleLineage, right: RoleLineage, *, explicit_zip: bool) -> Mismatch | None:
    """Return the first pair that names or source indexes show to be misaligned.

    Source names are checked first, because later steps may rename items. With `explicit_zip`, only
    a shift that upstream failures caused in sources of equal length counts.
    """
    if explicit_zip:
        return _find_index_mismatch(left, right, explicit_zip)
    if (one := left.main_source) and (other := right.main_source):
        matches, mismatch = _compare_origin_names(one, other, "their sources' names")
        if mismatch or (matches and one.is_one_to_one and other.is_one_to_one):
            return mismatch
    return (
        _find_index_mismatch(left, right, explicit_zip)
        or _compare_origin_names(left.own_origin, right.own_origin, "their names")[1]
    )


def _compare_origin_names(left: Origin, right: Origin, label: str) -> tuple[bool, Mismatch | None]:
    """Return whether the names prove that all pairs match, and the first pair that does not."""
    pairs = pl.DataFrame({"left": left.indexes, "right": right.indexes})
    proven = False
    for one, other in iterate_names(left, right):
        matches = compare_names(one, other, pairs)
        if matches is not None and not matches.all():
            index = matches.not_().arg_true()[0]
            names = f"{one[left.indexes[index]]!r} and {other[right.indexes[index]]!r}"
            return False, Mismatch(index, f"{label}, {names}, identify different items")
        proven = matches is not None and one.is_unique().all() and other.is_unique().all()
    return proven, None


def iterate_names(left: Origin, right: Origin) -> Iterator[tuple[pl.Series, pl.Series]]:
    yield left.names, right.names
    if not (left.qualified_names.equals(left.names) and right.qualified_names.equals(right.names)):
        yield left.qualified_names, right.qualified_names


def _iterate_comparable_origins(
    left: RoleLineage, right: RoleLineage, explicit_zip: bool
) -> Iterator[tuple[Origin, Origin]]:
    """Yield the origins whose indexes are expected to correspond, upstream first.

    Those are origins of equal length, and then sources that only failures reduced to equal length.
    """

    def is_from_failures(one: Origin, other: Origin) -> bool:
        return left.is_loss_from_failures(one) and right.is_loss_from_failures(other)

    for one, other in product(left.origins, right.origins):
        same_shape = (len(one.ids), one.used_count) == (len(other.ids), other.used_count)
        if same_shape and (not explicit_zip or is_from_failures(one, other)):
            yield one, other
    for one, other in () if explicit_zip else product(left.sources, right.sources):
        if one.used_count == other.used_count and is_from_failures(one, other):
            yield one, other


def _find_index_mismatch(
    left: RoleLineage, right: RoleLineage, explicit_zip: bool
) -> Mismatch | None:
    if left.preserves_indexes and right.preserves_indexes:
        return None
    for one, other in _iterate_comparable_origins(left, right, explicit_zip):
        if one.indexes.unique(maintain_order=True).equals(
            other.indexes.unique(maintain_order=True)
        ):
            if one.is_one_to_one and len(one.ids) > one.used_count:
                return None  # Both roles lost the same indexes.
            continue
        if _compare_origin_names(one, other, "")[0]:
            return None
        index = (one.indexes != other.indexes).arg_true()[0]
        return Mismatch(
            index,
            f"they derive from index {one.indexes[index]} and index {other.indexes[index]} of "
            "their sources, because an upstream step failed on, removed or reordered items",
        )
    return None
