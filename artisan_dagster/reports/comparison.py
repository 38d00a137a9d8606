"""Compares two runs: their steps' configuration, and their output items."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from msgspec.structs import replace

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.cache.miss_reasons import describe_spec_changes
from artisan_dagster.core.records import StepRecord, Stream
from artisan_dagster.store.run_view import RunView

_MATCH_COLUMNS = ["name", "origin"]


@dataclass
class OutputDiff:
    """The differences in one output. Items are matched by name and, if it repeats, by source files.

    A repeated name is followed by those files in parentheses, or else by a prefix of the item's id.
    `changed` items differ in content; `values` has a changed metric's old and new value by key.
    `counts` has the length of each list before truncation, and `same` for items with equal content.
    """

    role: str
    counts: dict[str, int]
    added: list[str]
    removed: list[str]
    changed: list[str]
    values: dict[str, dict[str, list[Any]]]


@dataclass
class StepDiff:
    """`state` is `added`, `removed`, `changed` or `same`. `changes` lists configuration changes."""

    step: str
    state: str
    changes: list[str] = field(default_factory=list)
    outputs: list[OutputDiff] = field(default_factory=list)


def compare_runs(old: RunView, new: RunView, limit: int | None) -> list[StepDiff]:
    """Compare the steps of two runs by name, listing at most `limit` items of each kind."""
    before, after = ({step.step_key: step for step in view.steps} for view in (old, new))
    diffs = []
    for key in after | before:
        if key not in before or key not in after:
            diffs.append(StepDiff(key, "added" if key in after else "removed"))
            continue
        old_step, new_step = before[key], after[key]
        changes = _describe_changes(
            old_step, new_step, compare_code=not new.get_inner_steps(new_step)
        )
        old_inner, new_inner = (
            {r.step_key: r for r in v.get_inner_steps(s)}
            for v, s in ((old, old_step), (new, new_step))
        )
        for name in new_inner | old_inner:
            if name in old_inner and name in new_inner:
                changes += [
                    f"{name}: {change}"
                    for change in _describe_changes(old_inner[name], new_inner[name])
                ]
            else:
                changes.append(f"{name} was {'added' if name in new_inner else 'removed'}")
        left, right = old.get_outputs(old_step), new.get_outputs(new_step)
        outputs = [
            _compare_output(old, new, role, left.get(role), right.get(role), limit)
            for role in right | left
            if len({side[role].stream_id if role in side else None for side in (left, right)}) > 1
        ]
        diffs.append(StepDiff(key, "changed" if changes or outputs else "same", changes, outputs))
    return diffs


def _describe_changes(old: StepRecord, new: StepRecord, compare_code: bool = True) -> list[str]:
    changes = [f"status {old.status} -> {new.status}"] if old.status != new.status else []
    before, after = (record.metadata.get("rows", {}) for record in (old, new))
    counts = [
        f"{name.replace('_', ' ')} {before[name]:,} -> {after[name]:,}"
        for name in ("rows_changed", "rows_added", "rows_dropped", "rows_out")
        if before and after and before[name] != after[name]
    ]
    if not (old.key_parts and new.key_parts):  # Only a creator with input items records them.
        if not (compare_code and old.code_version and new.code_version):
            old = replace(old, code_version=new.code_version)
        old, new = (
            replace(r, key_parts={"params": r.params, "code": {}, "batch": None})
            for r in (old, new)
        )
    return changes + describe_spec_changes(old, new) + counts


def _describe_outputs(
    old: RunView, new: RunView, old_stream: Stream | None, new_stream: Stream | None
) -> list[pl.DataFrame]:
    """Describe an output in both runs. `origin` is empty if the name alone identifies the item."""
    views, columns = (old, new), ("name", "extension", "content_hash", "artifact_type", "fields")
    # Type-specific fields count as content: a shard's fields select its rows.
    content = pl.concat_str("content_hash", pl.col("fields").hash(), separator=" ")
    sides = [
        view.catalog.describe_artifacts(
            view.get_artifact_ids([stream] if stream else []), *columns
        ).with_columns(
            name=pl.col("name") + pl.col("extension"), origin=pl.lit(""), content_hash=content
        )
        for view, stream in zip(views, (old_stream, new_stream), strict=True)
    ]
    names = _find_duplicates(side["name"] for side in sides)
    # A name may be unique in this output only because a filter removed its duplicate.
    files = _find_duplicates(view.files["path"].str.split(os.sep).list.last() for view in views)
    for index, side in enumerate(sides if names or files else ()):
        sources = views[index].find_source_paths(side["artifact_id"])
        origins = [
            ", ".join(
                p for p in sources.get(i, ()) if name in names or os.path.basename(p) in files
            )
            for i, name in side.select("artifact_id", "name").rows()
        ]
        sides[index] = side.with_columns(origin=pl.Series(origins, dtype=pl.String))
    return sides


def _find_duplicates(columns: Iterable[pl.Series]) -> set[str]:
    return {text for column in columns for text in column.filter(column.is_duplicated())}


def _compare_output(
    old: RunView,
    new: RunView,
    role: str,
    old_stream: Stream | None,
    new_stream: Stream | None,
    limit: int | None,
) -> OutputDiff:
    identity_columns, is_unique = (
        [*_MATCH_COLUMNS, "content_hash"],
        pl.len().over(_MATCH_COLUMNS) == 1,
    )
    qualifier = pl.when(is_unique).then("origin").otherwise(pl.col("artifact_id").str.head(12))
    left, right = (
        side.with_columns(
            occurrence=pl.int_range(pl.len()).over(identity_columns),
            is_unique=is_unique,
            label=pl.when(qualifier == "")
            .then("name")
            .otherwise(pl.format("{} ({})", "name", qualifier)),
        )
        for side in _describe_outputs(old, new, old_stream, new_stream)
    )
    only_old, only_new = (
        side.join(other, on=[*identity_columns, "occurrence"], how="anti", maintain_order="left")
        for side, other in ((left, right), (right, left))
    )
    # Items that share both name and origin are ambiguous, so they are never paired.
    changed = only_new.filter("is_unique").join(
        only_old.filter("is_unique"), on=_MATCH_COLUMNS, suffix="_old", maintain_order="left"
    )
    groups = {
        "added": only_new.join(changed, on=_MATCH_COLUMNS, how="anti", maintain_order="left"),
        "removed": only_old.join(changed, on=_MATCH_COLUMNS, how="anti", maintain_order="left"),
        "changed": changed,
    }
    counts = {kind: group.height for kind, group in groups.items()}
    truncated = {kind: group.head(limit or group.height) for kind, group in groups.items()}
    return OutputDiff(
        role,
        counts | {"same": right.height - only_new.height},
        **{kind: group["label"].to_list() for kind, group in truncated.items()},
        values=_compare_metric_values(
            new, truncated["changed"].filter(artifact_type=ArtifactTypes.METRIC)
        ),
    )


def _compare_metric_values(view: RunView, changed: pl.DataFrame) -> dict[str, dict[str, list[Any]]]:
    ids = pl.concat([changed["artifact_id"], changed["artifact_id_old"]])
    values_by_id: dict[str, dict[str, Any]] = {}
    for artifact_id, key, number, text, boolean in view.catalog.read_metric_values(ids).rows():
        value = text if text is not None else boolean if number is None else number
        values_by_id.setdefault(artifact_id, {})[key] = value
    values = {}
    for name, new_id, old_id in changed.select("label", "artifact_id", "artifact_id_old").rows():
        old, new = values_by_id.get(old_id, {}), values_by_id.get(new_id, {})
        pairs = {key: [old.get(key), new.get(key)] for key in new | old}
        values[name] = {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}
    return values
