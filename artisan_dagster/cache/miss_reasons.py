"""Explains cache misses by comparing a step with its previous run."""

import json
from collections.abc import Sequence
from typing import Any

import polars as pl

from artisan_dagster.cache.key_spec import CacheKeySpec
from artisan_dagster.cache.keys import UnitLayout
from artisan_dagster.cache.lookup import LookupResult
from artisan_dagster.cache.tool_keys import describe_tooling_changes
from artisan_dagster.core.errors import format_count
from artisan_dagster.core.records import Status, StepRecord
from artisan_dagster.core.redaction import redact_step_record
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.store import Store

_MAX_LISTED_NAMES = 3
_FIRST_RUN = "first run of this step"


def _get_bypass_reasons(head: StepRecord, specs: Sequence[CacheKeySpec]) -> list[str]:
    uncacheable = [reason for spec in specs for reason in spec.uncacheable_reasons]
    return ["skip_cache"] * head.skip_cache + uncacheable


def explain_step_misses(
    store: Store, records: Sequence[StepRecord], specs: Sequence[CacheKeySpec]
) -> list[str]:
    """Return the miss reasons that apply to every item. Those of a fused step start with its name."""
    head, reasons = records[0], []
    if bypass_reasons := _get_bypass_reasons(head, specs):
        return bypass_reasons
    before = find_previous_record(store, head)
    if before is None:
        return [_FIRST_RUN]
    for current in records:
        earlier = before if current is head else find_previous_record(store, current)
        changes = describe_spec_changes(earlier, current) if earlier else [_FIRST_RUN]
        reasons += (
            changes if current is head else [f"{current.step_name}: {change}" for change in changes]
        )
    if not reasons and before.recipe != head.recipe:
        return ["it is fused with different steps than in its last run"]
    return reasons


def explain_misses(
    store: Store,
    catalog: Catalog,
    records: Sequence[StepRecord],
    specs: Sequence[CacheKeySpec],
    layout: UnitLayout,
    lookup: LookupResult,
) -> list[str]:
    """Return the reasons for a segment's misses. `catalog` includes its uncommitted inputs."""
    reasons = explain_step_misses(store, records, specs)
    if _get_bypass_reasons(records[0], specs):
        return reasons
    if reasons == [_FIRST_RUN]:  # It may have been killed, or have run under another name.
        return _explain_item_misses(catalog, [], layout, lookup, explain_all=False) or reasons
    earlier = [before for record in records if (before := find_previous_record(store, record))]
    return reasons + _explain_item_misses(catalog, earlier, layout, lookup, explain_all=not reasons)


def find_previous_record(store: Store, record: StepRecord) -> StepRecord | None:
    """Return the latest non-skipped creator record with this pipeline and step key.

    A record of the same partition takes precedence.
    """
    is_same_step = (pl.col("pipeline") == record.pipeline) & (pl.col("step_key") == record.step_key)
    is_same_step &= (pl.col("recipe") != "") & (pl.col("status") != Status.SKIPPED.value)
    in_partition = store.history.find_latest_step(
        is_same_step & pl.col("partition").eq_missing(record.partition)
    )
    return in_partition or (
        store.history.find_latest_step(is_same_step) if record.partition else None
    )


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def describe_spec_changes(before: StepRecord, current: StepRecord) -> list[str]:
    """Describe how a step's operation, params, tool, code and batching differ between two runs."""
    before, current = redact_step_record(before), redact_step_record(current)
    old, new = before.key_parts, current.key_parts
    if before.operation != current.operation:
        return [f"operation {before.operation} -> {current.operation}"]
    old_format, new_format = (parts.get("cache_format", 1) for parts in (old, new))
    if old_format != new_format:
        return [f"artisan-dagster's cache format {old_format} -> {new_format}"]
    old_settings, new_settings = old.get("settings", {}), new.get("settings", {})
    changes = [
        f"the process's {label} changed"
        for label in new_settings | old_settings
        if old_settings.get(label) != new_settings.get(label)
    ]
    for name in new["params"] | old["params"]:
        if old["params"].get(name) != new["params"].get(name):
            old_value, value = (
                _format_value(r.params[name]) if name in r.params else "(absent)"
                for r in (before, current)
            )
            change = (
                f"{old_value} -> {value}" if old_value != value else f"{value} has other content"
            )
            changes.append(f"params.{name} {change}")
    changes += describe_tooling_changes(old, new)
    if before.code_version != current.code_version:
        changes += _describe_code_changes(old["code"], new["code"])
    if old["batch"] != new["batch"]:
        changes.append(f"artifacts_per_unit {old['batch'] or 'all'} -> {new['batch'] or 'all'}")
    return changes


def _describe_code_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    versioned = [label for label in new if label == "version" or label.startswith("library ")]
    changes = [
        f"{label} {old[label]} -> {new[label]}"
        for label in versioned
        if old.get(label, new[label]) != new[label]
    ]
    if any(change.startswith("library python ") for change in changes):
        return changes  # All bytecode differs between Python versions, so skip the code changes.
    # Labels contain the module's name, which is not in the fingerprint, so digests are compared.
    known = set(old.values())
    edited = [
        label for label, digest in new.items() if label not in versioned and digest not in known
    ]
    edited = [label for label in edited if label in old] or edited
    # A function operation has two parts with one name: its class and its function.
    edited = list(dict.fromkeys(label.partition(" (")[0] for label in edited))
    changes += [f"code changed in {label}" for label in edited[: 2 * _MAX_LISTED_NAMES]]
    return changes or ["code changed"]


def _explain_item_misses(
    catalog: Catalog,
    earlier: Sequence[StepRecord],
    layout: UnitLayout,
    lookup: LookupResult,
    *,
    explain_all: bool,
) -> list[str]:
    """Return per-item miss reasons. Set `explain_all` if no step-level reason covers the misses."""
    misses, reasons = lookup.misses, []
    step_ids = pl.Series(
        [record.step_id for record in earlier if record.failed_count], dtype=pl.String
    )
    failed = catalog.find_rows("failures", "step_id", step_ids, "unit_key")["unit_key"]
    for condition, reason in (
        (match_values("unit", lookup.evicted), "whose outputs are no longer stored"),
        (match_values("unit_key", failed).fill_null(False), "that failed last time"),
    ):
        if count := int(misses.filter(condition)["items"].sum()):
            reasons.append(f"{format_count(count, 'item')} {reason}")
            misses = misses.filter(~condition)
    if not earlier:
        return [_FIRST_RUN] * bool(reasons and misses.height) + reasons
    before, explained = earlier[0], misses["unit"].clear()
    items_share_units = layout.unit_size > 1 or layout.is_aggregate
    for role in layout.columns if misses.height else ():
        old = pl.concat([to_id_series([]), *map(catalog.read_stream, before.inputs.get(role, ()))])
        missed = layout.select_ids(role, misses["unit"])
        new = missed.filter(~missed.is_in(old.implode())).unique(maintain_order=True)
        removed = old.filter(~old.is_in(layout.columns[role].implode()))
        role_suffix = f" in {role!r}" if len(layout.columns) > 1 else ""
        # Removing an item causes a miss only for other items of its unit.
        reasons += _describe_input_changes(catalog, new, removed, role_suffix, items_share_units)
        if len(new):
            indexes = layout.columns[role].is_in(new.implode()).arg_true().cast(pl.Int64)
            explained = pl.concat([explained, (indexes // layout.unit_size).alias("unit")])
    if explain_all and (
        count := int(misses.filter(~match_values("unit", explained))["items"].sum())
    ):
        if before.metadata.get("uncached"):
            reason = "not cached last time"
        elif before.status in (Status.SUCCEEDED, Status.PARTIAL):
            reason = "whose batch, partners or associated artifacts changed"
        else:
            reason = "left unfinished last time"
        reasons.append(f"{format_count(count, 'item')} {reason}")
    return reasons


def _describe_input_changes(
    catalog: Catalog, new_ids: pl.Series, old_ids: pl.Series, role_suffix: str, with_removed: bool
) -> list[str]:
    """Classify inputs as new, changed or removed, by matching the names of the two sets of ids."""
    new, old = (catalog.describe_artifacts(ids, "name") for ids in (new_ids, old_ids))
    joined = new.join(old.unique("name"), on="name", how="left", maintain_order="left")
    changed, added = joined.drop_nulls(), joined.filter(pl.col("artifact_id_right").is_null())
    removed = old.filter(~match_values("name", new["name"]) & with_removed)
    reasons = []
    for kind, rows in (("new", added), ("changed", changed), ("removed", removed)):
        labels = [
            f"{name!r} {old_id[0][:8]} -> {id_[:8]}" if kind == "changed" else repr(name)
            for id_, name, *old_id in rows.head(_MAX_LISTED_NAMES).rows()
        ]
        if names := ", ".join(labels + ["..."] * (rows.height > _MAX_LISTED_NAMES)):
            reasons.append(f"{format_count(rows.height, f'{kind} input')}{role_suffix} ({names})")
    return reasons
