"""Validates dropped, changed and added rows: each needs exactly one event of an allowed kind.

The required fields of an event, such as a drop's reason, are checked earlier, by `Events`.
"""

from collections.abc import Mapping, Sequence

import polars as pl

from artisan_dagster.core.errors import format_count, format_names
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.events import ADDED, CHANGED, DROPPED, SPLIT_ASSIGNED, filter_by_kind
from artisan_dagster.rows.api.manifest import ALLOWED_EFFECTS, OperatorManifest
from artisan_dagster.rows.table.columns import IDENTITY, OCCURRENCE, ROW_KEY

VIOLATION_DESCRIPTIONS = {
    "lost": "in the input, but neither kept nor dropped with an event",
    "duplicated_in_output": "in the output more than once",
    "accounted_twice": "with more than one event",
    "event_for_unknown_row": "named by an event, but not in the input",
    "dropped_and_kept": "dropped by an event, but still in the output",
    "unaccounted_output": "in the output, but neither from the input nor added with an event",
    "changed_row_missing": "changed by an event, but not in the output",
    "added_row_missing": "added by an event, but not among the added rows",
    "changed_without_event": "edited without an event",
    "split_changed_without_event": "moved to a split that no event assigns",
}
MAX_SAMPLE_ROWS = 20

_EFFECTS = {DROPPED: "drop", CHANGED: "change", ADDED: "add_rows", SPLIT_ASSIGNED: "assign_split"}
_AS_IDENTITY = pl.col("row_key").alias(ROW_KEY), pl.col("occurrence").alias(OCCURRENCE)


def check_effects(
    manifest: OperatorManifest, events: pl.DataFrame, *, added: bool, new_columns: bool
) -> None:
    """Raise `kind_effect_violated` for an effect that `manifest.kind` does not allow."""
    effects = {_EFFECTS[kind] for kind in events["kind"].unique()}
    effects |= {
        name for name, occurred in (("add_rows", added), ("add_columns", new_columns)) if occurred
    }
    allowed = ALLOWED_EFFECTS[manifest.kind]
    if forbidden := sorted(effects.difference(allowed)):
        raise OperatorError(
            "kind_effect_violated",
            f"{manifest.ref} is a {manifest.kind}, so it may not {' or '.join(forbidden)}. "
            f"Its allowed effects: {', '.join(allowed) or 'none'}.",
            {"kind": manifest.kind.value, "effects": forbidden, "allowed": list(allowed)},
        )


def find_event_violations(events: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Find events that repeat a row, or that name no input row and so have a null `position`."""
    if not events["position"].has_nulls() and events["position"].n_unique() == events.height:
        return {}
    known = events.filter(pl.col("position").is_not_null())
    violations = {
        "event_for_unknown_row": events.filter(pl.col("position").is_null()),
        "accounted_twice": known.filter(pl.col("position").is_duplicated()),
    }
    return {name: rows.select(_AS_IDENTITY) for name, rows in violations.items()}


def find_output_violations(
    before: pl.DataFrame, after: pl.DataFrame, events: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    """Compare the output rows with the input and the events, by input index (`position`)."""
    if after["position"].equals(before["position"]) and filter_by_kind(events, DROPPED).is_empty():
        return {}

    def has_position_in(positions: pl.Series) -> pl.Expr:
        return pl.col("position").is_in(positions.implode())

    kept = has_position_in(after["position"])
    dropped, changed = (
        has_position_in(filter_by_kind(events, kind)["position"]) for kind in (DROPPED, CHANGED)
    )
    known = pl.col("position").is_not_null()
    return {
        "lost": before.filter(~kept & ~dropped & ~changed),
        "duplicated_in_output": after.filter(known & pl.col("position").is_duplicated()),
        "dropped_and_kept": before.filter(kept & dropped),
        "unaccounted_output": after.filter(~known),
        "changed_row_missing": before.filter(changed & ~kept),
    }


def find_added_row_violations(rows: pl.DataFrame, events: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Match added rows with their events by ROW_KEY, and by OCCURRENCE for equal keys."""
    return {
        "unaccounted_output": rows.join(events, on=IDENTITY, how="anti"),
        "added_row_missing": events.join(rows, on=IDENTITY, how="anti"),
    }


def raise_on_violations(
    manifest: OperatorManifest,
    violations: Mapping[str, pl.DataFrame],
    edited_columns: Sequence[str] = (),
) -> None:
    """Raise `conservation_violated` if any frame in `violations` has rows."""
    violating_rows = {
        name: rows.select(IDENTITY).unique(maintain_order=True)
        for name, rows in violations.items()
        if rows.height
    }
    if not violating_rows:
        return
    descriptions = [
        f"{name}: {format_count(rows.height, 'row')} {VIOLATION_DESCRIPTIONS[name]}, such as "
        f"{rows[ROW_KEY][0]!s:.12}#{rows[OCCURRENCE][0]}"
        for name, rows in violating_rows.items()
    ]
    details = {
        name: {"count": rows.height, "samples": list(map(list, rows.head(MAX_SAMPLE_ROWS).rows()))}
        for name, rows in violating_rows.items()
    }
    message = f"{manifest.ref} does not account for every row. {'; '.join(descriptions)}."
    message += f" Edited columns: {format_names(edited_columns)}." if edited_columns else ""
    raise OperatorError("conservation_violated", message, {"faults": details})
