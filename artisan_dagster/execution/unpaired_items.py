"""Finds the first item that has no partner in another role, for the error of a failed grouping."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from artisan_dagster.execution.pair_check import Origin, RoleLineage, iterate_names
from artisan_dagster.execution.pair_names import derive_keys, find_first_unmatched


class _Side(NamedTuple):
    """A role, one of its origins, and a key for each of `origin.ids`. Partners have equal keys."""

    lineage: RoleLineage
    origin: Origin
    keys: pl.Series

    @property
    def item_keys(self) -> pl.Series:
        return self.keys.gather(self.origin.indexes)


def describe_unpaired_item(left: RoleLineage, right: RoleLineage) -> str | None:
    """Name the first item that names or source indexes show to have no partner, if any."""
    for sides in _iterate_sides(left, right):
        candidates = [
            (index, side, other)
            for side, other in (sides, sides[::-1])
            if (index := find_first_unmatched(side.item_keys, other.item_keys)) is not None
        ]
        if candidates:
            return _describe_item(*min(candidates, key=lambda candidate: candidate[0]))
    return None


def have_related_names(left: RoleLineage, right: RoleLineage) -> bool:
    """Return whether the names of the roles' items, or of their sources, correspond."""
    return any(_derive_name_keys(*origins) for origins in _iterate_origins(left, right))


def _iterate_origins(left: RoleLineage, right: RoleLineage) -> Iterator[tuple[Origin, Origin]]:
    """Yield the origins that may correspond, upstream first, because later steps may rename items."""
    if left.main_source and right.main_source:
        yield left.main_source, right.main_source
    for one in left.origins:
        yield from ((one, other) for other in right.origins if len(one.ids) == len(other.ids))
    yield left.own_origin, right.own_origin


def _derive_name_keys(left: Origin, right: Origin) -> tuple[pl.Series, pl.Series] | None:
    qualified_first = reversed(list(iterate_names(left, right)))
    return next(filter(None, (derive_keys(*names) for names in qualified_first)), None)


def _iterate_sides(left: RoleLineage, right: RoleLineage) -> Iterator[tuple[_Side, _Side]]:
    """Key origins by name, or by index if their names are unrelated and their lengths are equal."""
    for one, other in _iterate_origins(left, right):
        keys = _derive_name_keys(one, other)
        if keys is None and len(one.ids) == len(other.ids):
            indexes = pl.int_range(len(one.ids), eager=True).cast(pl.String)
            keys = indexes, indexes
        if keys:
            yield _Side(left, one, keys[0]), _Side(right, other, keys[1])


def _describe_item(index: int, side: _Side, other: _Side) -> str:
    name = side.lineage.own_origin.names[index]
    origin_name = side.origin.qualified_names[side.origin.indexes[index]]
    source = f" (from {origin_name!r})" if origin_name not in ("", name) else ""
    text = f"{name!r}{source} of {side.lineage.role!r} has no partner in {other.lineage.role!r}"
    partner_index = other.keys.index_of(side.item_keys[index])
    if partner_index is None:
        return f"{text}."
    partner_name = other.origin.qualified_names[partner_index]
    partner = repr(partner_name) if partner_name else "its partner"
    if step_name := other.lineage.find_failed_step(other.origin.ids[partner_index]):
        return f"{text}, because {partner} failed in step {step_name!r}."
    return f"{text}, because an upstream step dropped {partner}."
