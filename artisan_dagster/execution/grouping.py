"""Groups the artifacts of several input roles: by position, by lineage, or as a cross product."""

import logging
import math
from collections.abc import Sequence
from itertools import combinations

import polars as pl

from artisan_dagster.core.errors import StepError
from artisan_dagster.core.records import Stream
from artisan_dagster.execution.inputs import StepInputs
from artisan_dagster.execution.pair_check import RoleLineage, find_mismatch
from artisan_dagster.execution.unpaired_items import describe_unpaired_item, have_related_names
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.settings import GroupByStrategy
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.lineage import find_ancestors

logger = logging.getLogger(__name__)

MAX_GROUPS = 50_000_000
_USE_LINEAGE = "To pair items by their common ancestor, set group_by = GroupByStrategy.LINEAGE."
_ALIGN_ROLES = "Give each role the same samples in the same order."
_USE_ZIP = ' To pair these items anyway, set group_by="zip".'
_USE_POSITION = "Their names correspond, so remove group_by to pair them by position."
_USE_CROSS = (
    "To pair each item with every item of the other role, set group_by = "
    "GroupByStrategy.CROSS_PRODUCT."
)


def group_inputs(
    operation: OperationDefinition, inputs: StepInputs, metadata: dict[str, object]
) -> dict[str, pl.Series]:
    """Return each non-empty role's ids, aligned so that index `i` of every role is one group."""
    ids = {role: role_ids for role, role_ids in inputs.ids.items() if len(role_ids)}
    if len(ids) < 2 or (operation.independent_input_streams and operation.group_by is None):
        return ids
    if operation.group_by == GroupByStrategy.CROSS_PRODUCT:
        return _group_by_cross_product(ids)
    if operation.group_by == GroupByStrategy.LINEAGE:
        return _group_by_lineage(inputs, metadata)
    lineages = [RoleLineage(inputs, role) for role in ids]
    if len(set(map(len, ids.values()))) > 1:
        raise StepError(_describe_unequal_lengths(inputs, lineages))
    _check_alignment(inputs, lineages, explicit_zip=operation.group_by == GroupByStrategy.ZIP)
    return ids


def _describe_unequal_lengths(inputs: StepInputs, lineages: Sequence[RoleLineage]) -> str:
    """Return the error message, which names an unpaired item and a `group_by` that fits, if any."""
    lengths = ", ".join(f"{lineage.role!r} has {len(lineage.ids)}" for lineage in lineages)
    longest_first = sorted(lineages, key=lambda lineage: -len(lineage.ids))
    pairs = [
        (one, other)
        for one, other in combinations(longest_first, 2)
        if len(one.ids) > len(other.ids)
    ]
    unpaired = next(filter(None, (describe_unpaired_item(*pair) for pair in pairs)), None)
    if _can_group_by_lineage(inputs, lineages):
        advice = _USE_LINEAGE
    elif unpaired or any(have_related_names(*pair) for pair in combinations(lineages, 2)):
        advice = _ALIGN_ROLES
    else:
        advice = f"{_ALIGN_ROLES} {_USE_CROSS}"
    if unpaired is None:
        longest, shortest = longest_first[0], longest_first[-1]
        name = longest.own_origin.names[len(shortest.ids)]
        unpaired = f"By position, {name!r} of {longest.role!r} has no partner in {shortest.role!r}."
    return f"Roles paired by position must be equally long, but {lengths}. {unpaired} {advice}"


def _can_group_by_lineage(inputs: StepInputs, lineages: Sequence[RoleLineage]) -> bool:
    """Return whether LINEAGE would pair these roles, and not just join them on a shared reference."""
    if len(inputs.ids) != 2:
        return False
    left, right = (keys["anchors"] for keys in _compute_join_keys(inputs, lineages))
    if not left.is_in(right.implode()).any():
        return False
    one, other = ({s.stream_id for s in lineage.root_streams} for lineage in lineages)
    return one <= other or other <= one or (left.is_unique().all() and right.is_unique().all())


def _check_group_count(group_count: int) -> None:
    if group_count > MAX_GROUPS:
        raise StepError(
            f"The inputs make {group_count:,} groups, and a step takes at most {MAX_GROUPS:,}."
        )


def _group_by_cross_product(ids: dict[str, pl.Series]) -> dict[str, pl.Series]:
    stride = total = math.prod(map(len, ids.values()))
    _check_group_count(total)
    indexes, aligned = pl.int_range(total, eager=True), {}
    for role, role_ids in ids.items():
        stride //= len(role_ids)
        aligned[role] = role_ids.gather(indexes // stride % len(role_ids))
    return aligned


def _collect_upstream_streams(inputs: StepInputs, streams: list[Stream]) -> dict[str, Stream]:
    """Return the non-empty streams among `streams` and all their upstream inputs, by stream id."""
    records = inputs.scope.history.find_upstream_steps(streams).values()
    candidates = [*streams, *(stream for record in records for stream in record.wired)]
    return {stream.stream_id: stream for stream in candidates if stream.count}


def _find_anchors(inputs: StepInputs, lineages: Sequence[RoleLineage]) -> list[pl.DataFrame]:
    """Return a frame for each of two roles: `artifact_id`, and `anchors` to match its partners by.

    An item's anchors are its ancestors in the nearest streams that both roles descend from, and any
    nearer ancestors that both share. More distant ones are omitted, as all items may share them.
    """
    left, right = (_collect_upstream_streams(inputs, role.wired_streams) for role in lineages)
    common = [stream for stream_id, stream in left.items() if stream_id in right]
    upstream_ids = {
        stream_id
        for stream in common
        for stream_id in _collect_upstream_streams(inputs, [stream])
        if stream_id != stream.stream_id
    }
    nearest = [stream for stream in common if stream.stream_id not in upstream_ids] or common
    stop_ids = pl.concat([to_id_series([]), *map(inputs.catalog.read_stream, nearest)])
    walks = [
        find_ancestors(inputs.catalog, role.ids, stop_ids) if nearest else role.ancestors
        for role in lineages
    ]
    return [
        walk.filter(
            match_values("ancestor_id", stop_ids)
            | match_values("ancestor_id", other["ancestor_id"])
        )
        .group_by("artifact_id")
        .agg(anchors=pl.col("ancestor_id").unique().sort())
        for walk, other in (walks, walks[::-1])
    ]


def _check_alignment(
    inputs: StepInputs, lineages: Sequence[RoleLineage], *, explicit_zip: bool
) -> None:
    """Raise StepError for the first index at which the items of two roles do not belong together."""
    errors: dict[int, str] = {}
    for left, right in combinations(lineages, 2):
        first, second = left.role, right.role
        if left.ids.equals(right.ids):
            continue
        index, proven = _compare_ancestors(inputs, left, right)
        if index is not None:
            advice = _USE_LINEAGE if _can_group_by_lineage(inputs, lineages) else _ALIGN_ROLES
            cause = f"which come from different items. {advice}"
        elif not proven and (mismatch := find_mismatch(left, right, explicit_zip=explicit_zip)):
            index = mismatch.pair_index
            cause = f"but {mismatch.reason}. {_ALIGN_ROLES}{'' if explicit_zip else _USE_ZIP}"
        else:
            continue
        one, other = left.own_origin.names[index], right.own_origin.names[index]
        errors.setdefault(
            index,
            f"Pairing by position puts {one!r} of {first!r} with {other!r} of {second!r}, {cause}",
        )
    if errors:
        raise StepError(errors[min(errors)])


def _compare_ancestors(
    inputs: StepInputs, left: RoleLineage, right: RoleLineage
) -> tuple[int | None, bool]:
    """Return the index of the first pair whose shared ancestors differ, if any.

    Also return whether every pair has ancestors of its own, which proves that the roles are aligned.
    """
    pairs = pl.DataFrame({"left": left.ids, "right": right.ids}).with_row_index()
    for side, anchors in zip(("left", "right"), _find_anchors(inputs, (left, right)), strict=True):
        named = anchors.rename({"artifact_id": side, "anchors": f"{side}_anchors"})
        pairs = pairs.join(named, on=side, maintain_order="left")
    one, other = pl.col("left_anchors"), pl.col("right_anchors")
    shared = one.list.set_intersection(other).list.len()
    mismatched = pairs.filter(shared < pl.min_horizontal(one.list.len(), other.list.len()))
    if mismatched.height:
        return mismatched["index"][0], False
    distinct_count = pairs.select(one.list.join("").n_unique()).item()
    return None, distinct_count == len(left.ids) > 1


def _compute_join_keys(inputs: StepInputs, lineages: Sequence[RoleLineage]) -> list[pl.DataFrame]:
    """Return the items of each role that have anchors, in order, with the anchors as one string."""
    return [
        lineage.ids.to_frame("artifact_id")
        .join(anchors, on="artifact_id", maintain_order="left")
        .with_columns(pl.col("anchors").list.join(""))
        for lineage, anchors in zip(lineages, _find_anchors(inputs, lineages), strict=True)
    ]


def _describe_missing_ancestor(left: RoleLineage, right: RoleLineage) -> str:
    error = f"LINEAGE grouping found no ancestor that {left.role!r} and {right.role!r} share."
    advice = _USE_POSITION if have_related_names(left, right) else _USE_CROSS
    if unpaired := describe_unpaired_item(left, right):
        advice = f"{unpaired} {_ALIGN_ROLES} Then remove group_by to pair them by position."
    return f"{error} {advice}"


def _group_by_lineage(inputs: StepInputs, metadata: dict[str, object]) -> dict[str, pl.Series]:
    first, second = inputs.ids
    lineages = [RoleLineage(inputs, role) for role in inputs.ids]
    left, right = _compute_join_keys(inputs, lineages)
    if left.is_empty() or right.is_empty():
        raise StepError(_describe_missing_ancestor(*lineages))
    counts = left["anchors"].value_counts().join(right["anchors"].value_counts(), on="anchors")
    _check_group_count(int((counts["count"].cast(pl.Int64) * counts["count_right"]).sum()))
    pairs = left.join(right, on="anchors", maintain_order="left_right")
    aligned = {first: pairs["artifact_id"], second: to_id_series(pairs["artifact_id_right"])}
    unpaired = {role: len(inputs.ids[role]) - ids.n_unique() for role, ids in aligned.items()}
    if any(unpaired.values()):
        metadata["unpaired"] = unpaired
        summary = " and ".join(f"{count} of {role!r}" for role, count in unpaired.items() if count)
        logger.warning(
            "Step %r: LINEAGE grouping found no partner for %s.", inputs.step.name, summary
        )
    return aligned
