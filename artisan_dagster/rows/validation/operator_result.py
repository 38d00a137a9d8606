"""Validates an `OperatorResult` against its input, then orders and re-keys the output rows."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.arrow_casts import conform_to_schema
from artisan_dagster.rows.api.events import (
    ADDED,
    CHANGED,
    DROPPED,
    NO_EVENTS,
    SPLIT_ASSIGNED,
    Events,
    create_event_error,
    filter_by_kind,
    get_identities,
)
from artisan_dagster.rows.api.row_operator import OperatorResult
from artisan_dagster.rows.api.run_context import RunContext, to_arrow_table
from artisan_dagster.rows.table import columns, json_text, keys
from artisan_dagster.rows.table.columns import IDENTITY, OCCURRENCE, ROW_KEY, SPLIT, SYSTEM_SCHEMA
from artisan_dagster.rows.validation import conservation
from artisan_dagster.rows.validation.column_diff import diff_column, diff_tables
from artisan_dagster.rows.validation.column_types import restore_column_types

MAX_REPORT_BYTES = 4 << 20
NARROW_COLUMNS = [*IDENTITY, SPLIT]

_EVENT_IDENTITY = ["row_key", "occurrence"]


@dataclass(frozen=True)
class ValidatedBatch:
    """Validated rows in input order, with each added row after its parent.

    `row_positions` has, per row, its input `position` and whether it was `added`. `events` has a
    `position` column too. Unless `rewritten`, `rows` has only `NARROW_COLUMNS`, and the other
    columns equal the input's. The occurrence of a re-keyed or added row is still null.
    """

    rows: pa.Table
    row_positions: pl.DataFrame
    events: pl.DataFrame
    rewritten: bool
    report: dict[str, Any] | None = None


def validate_result(
    result: Any,
    ctx: RunContext,
    read: Callable[[Sequence[str] | None], pa.Table],
    *,
    json_decoded: bool,
) -> ValidatedBatch:
    """Validate `result` against the input rows. `read` returns the requested input columns.

    `json_decoded` is true if the operator received JSON text decoded to plain text.
    """
    manifest = ctx.manifest
    if not isinstance(result, OperatorResult):
        type_name = type(result).__name__
        raise create_event_error(f"{manifest.ref} must return an OperatorResult, not {type_name}.")
    events = _collect_events(result, ctx)
    output, added = (
        None if rows is None else columns.widen_types(to_arrow_table(rows))
        for rows in (result.output, result.added)
    )
    added = added if added is not None and added.num_rows else None
    before = read(NARROW_COLUMNS if output is None and added is None else None)
    new_columns = [
        name
        for name in (before if output is None else output).column_names
        if name not in before.column_names
    ]
    conservation.check_effects(
        manifest, events, added=added is not None, new_columns=bool(new_columns)
    )
    _check_columns(result, ctx, before, output, new_columns)

    inputs = get_identities(before).with_row_index("position")
    additions = filter_by_kind(events, ADDED)
    events = _join_input_positions(
        filter_by_kind(events, ADDED, exclude=True), inputs, _EVENT_IDENTITY
    )
    violations = conservation.find_event_violations(events)
    if output is None:
        conservation.raise_on_violations(manifest, violations)
        dropped_positions = filter_by_kind(events, DROPPED)["position"]
        positions = inputs["position"].filter(
            ~inputs["position"].is_in(dropped_positions.implode())
        )
        rows, rewritten = _take_rows(before, positions), False
    else:
        outputs = _join_input_positions(get_identities(output), inputs, IDENTITY)
        conservation.raise_on_violations(
            manifest, violations | conservation.find_output_violations(inputs, outputs, events)
        )
        positions = outputs["position"].sort()
        if not outputs["position"].is_sorted():
            output = output.take(outputs["position"].arg_sort().to_arrow())
        kept = _take_rows(before, positions)
        output = json_text.reencode_table(kept, output) if json_decoded else output
        rows, events, rewritten = _validate_edits(ctx, kept, output, positions, events)
    rows = _apply_splits(rows, positions, events)
    row_positions = positions.to_frame().with_columns(added=False)
    if added is not None or additions.height:
        rows, row_positions, additions = _insert_added_rows(
            ctx, rows, row_positions, added, additions, inputs
        )
        events, rewritten = pl.concat([events, additions]), True
    if not events["position"].is_sorted():
        events = events.sort("position", maintain_order=True)
    return ValidatedBatch(
        rows if rewritten else rows.select(NARROW_COLUMNS),
        row_positions,
        events,
        rewritten,
        _validate_report(result),
    )


def _collect_events(result: OperatorResult, ctx: RunContext) -> pl.DataFrame:
    event_groups = [result.events] if isinstance(result.events, Events) else list(result.events)
    if not all(isinstance(events, Events) for events in event_groups):
        raise create_event_error(
            "`events` must hold only results of ctx.drop, change, add and assign_split."
        )
    if (
        result.output is None
        and (omitted_count := ctx.event_count - sum(map(len, event_groups))) > 0
    ):
        raise create_event_error(
            f"{ctx.manifest.ref} created {omitted_count:,} events that its result omits."
        )
    frames = [NO_EVENTS, *(events.frame for events in event_groups)]
    return pl.concat(frames, rechunk=len(frames) > 8)


def _validate_report(result: OperatorResult) -> dict[str, Any] | None:
    if result.report is None:
        return None
    try:
        text = json.dumps(dict(result.report), default=lambda value: value.tolist())
    except (TypeError, ValueError, AttributeError) as error:
        raise create_event_error(f"`report` must be a JSON-serializable dict: {error}.") from None
    if len(text) > MAX_REPORT_BYTES:
        raise create_event_error(
            f"`report` exceeds the limit of {MAX_REPORT_BYTES >> 20} MiB of JSON."
        )
    return dict(json.loads(text, parse_constant=lambda _: None))


def _check_columns(
    result: OperatorResult,
    ctx: RunContext,
    before: pa.Table,
    output: pa.Table | None,
    new_columns: list[str],
) -> None:
    for name in new_columns:
        columns.require_new_column((), name)
    names = (before if output is None else output).column_names
    if len(set(names)) < len(names):
        duplicate_name = next(name for name in names if names.count(name) > 1)
        columns.require_new_column(names, duplicate_name)
    for name, role in (result.output_roles or {}).items():
        if role != columns.get_column_role(name, ctx.content_columns):
            message = f"{name!r} cannot become {role}: column roles are fixed within a recipe."
            raise OperatorError("column_protected", message, {"column": name})
    for name in (*IDENTITY, *ctx.content_columns) if output is not None else ():
        if name not in names:
            message = f"The output of {ctx.manifest.ref} must keep the column {name!r}."
            raise OperatorError("column_protected", message, {"column": name})


def _join_input_positions(rows: pl.DataFrame, inputs: pl.DataFrame, on: list[str]) -> pl.DataFrame:
    if all(
        rows[name].equals(inputs[input_name]) for name, input_name in zip(on, IDENTITY, strict=True)
    ):
        return rows.with_columns(inputs["position"])  # E.g. a mapper that changes every row.
    return rows.join(inputs, left_on=on, right_on=IDENTITY, how="left", maintain_order="left")


def _take_rows(table: pa.Table, positions: pl.Series) -> pa.Table:
    return table if len(positions) == table.num_rows else table.take(positions.to_arrow())


def _compute_for_rows(
    indices: pl.Series, compute: Callable[..., pl.Series], names: Sequence[str], *tables: pa.Table
) -> pl.Series:
    """Apply `compute` to the rows at `indices`. Above 80% of rows, computing all beats a copy."""
    parts = [table.select(names) for table in tables]
    if len(indices) > 0.8 * parts[0].num_rows:
        return compute(*parts).gather(indices)
    return compute(*(_take_rows(part, indices) for part in parts))


def _validate_edits(
    ctx: RunContext, before: pa.Table, after: pa.Table, positions: pl.Series, events: pl.DataFrame
) -> tuple[pa.Table, pl.DataFrame, bool]:
    """Check that every edit has an event, and re-key the edited rows. The tables are aligned."""
    for name in SYSTEM_SCHEMA.names:  # An operator may omit system columns other than the identity.
        if name not in after.column_names:
            after = after.append_column(before.schema.field(name), before[name])
    after = restore_column_types(before, after)
    user_columns = columns.get_user_columns(before.column_names)
    declared = positions.is_in(filter_by_kind(events, CHANGED)["position"].implode())
    edits = diff_tables(before, after)
    all_false = declared.clear(len(declared)).fill_null(False)
    undeclared = {
        name: rows & ~declared if name in user_columns else rows for name, rows in edits.items()
    }
    edited = reduce(or_, edits.values(), all_false)
    assigned_splits = _apply_splits(before, positions, events)[SPLIT]
    undeclared_split = diff_column(before[SPLIT], after[SPLIT])
    undeclared_split &= diff_column(assigned_splits, after[SPLIT])
    rows = get_identities(before)
    violation_masks = {
        "changed_without_event": reduce(or_, undeclared.values(), all_false),
        "split_changed_without_event": undeclared_split,
    }
    violations = {name: rows.filter(mask) for name, mask in violation_masks.items() if mask.any()}
    conservation.raise_on_violations(
        ctx.manifest, violations, [name for name in undeclared if undeclared[name].any()]
    )
    if not edited.any() and user_columns == columns.get_user_columns(after.column_names):
        rewritten = any(before[name].type != after[name].type for name in user_columns)
    else:
        rewritten = True

    indices = edited.arg_true()
    key, occurrence = rows
    if len(indices):
        indices = indices.filter(
            _compute_for_rows(indices, keys.find_rows_to_rehash, ctx.content_columns, before, after)
        )
    if len(indices):
        rekey = partial(keys.compute_row_keys, content_columns=ctx.content_columns)
        key = key.clone().scatter(
            indices, _compute_for_rows(indices, rekey, ctx.content_columns, after)
        )
        occurrence = occurrence.set(key != rows[ROW_KEY], None)
    new_identities = pl.DataFrame(
        {"position": positions, "new_row_key": key, "new_occurrence": occurrence}
    )
    changes = filter_by_kind(events, CHANGED)
    changes = changes.with_columns(
        new_identities[positions.search_sorted(changes["position"], side="left")]
    )
    events = pl.concat([filter_by_kind(events, CHANGED, exclude=True), changes])
    for name in SYSTEM_SCHEMA.names:
        after = columns.with_column(after, name, before[name])
    return keys.with_system_columns(after, key, **{OCCURRENCE: occurrence}), events, rewritten


def _apply_splits(rows: pa.Table, positions: pl.Series, events: pl.DataFrame) -> pa.Table:
    assigned = filter_by_kind(events, SPLIT_ASSIGNED)["position", "split"]
    if assigned.is_empty():
        return rows
    splits = positions.to_frame().join(assigned, on="position", how="left", maintain_order="left")
    return columns.with_column(
        rows, SPLIT, splits["split"].fill_null(pl.Series(rows[SPLIT])).to_arrow()
    )


def _insert_added_rows(
    ctx: RunContext,
    rows: pa.Table,
    row_positions: pl.DataFrame,
    added: pa.Table | None,
    events: pl.DataFrame,
    inputs: pl.DataFrame,
) -> tuple[pa.Table, pl.DataFrame, pl.DataFrame]:
    """Insert each added row after its parent, with the parent's split, or last if it has none."""
    added = rows.slice(0, 0) if added is None else added
    added = added.select([name for name in added.column_names if name not in SYSTEM_SCHEMA.names])
    for name in added.column_names:
        columns.require_new_column((), name)
    columns.require_columns(added.column_names, ctx.content_columns)
    key = keys.compute_row_keys(added, ctx.content_columns)
    added_identities = pl.DataFrame([key, keys.allocate_occurrences(key)])
    events = events.with_columns(
        events["row_key"].alias(ROW_KEY), keys.allocate_occurrences(events["row_key"])
    )
    events = _join_input_positions(events, inputs, ["related_row_key", "related_occurrence"])
    orphans = events.filter(pl.col("position").is_null() & pl.col("related_row_key").is_not_null())
    unknown = orphans.select(
        pl.col("related_row_key").alias(ROW_KEY), pl.col("related_occurrence").alias(OCCURRENCE)
    )
    violations = conservation.find_added_row_violations(added_identities, events)
    violations["event_for_unknown_row"] = unknown
    conservation.raise_on_violations(ctx.manifest, violations)

    events = added_identities.join(events, on=IDENTITY, maintain_order="left").drop(IDENTITY)
    system: dict[str, pl.Series | str] = {
        columns.ORIGIN: "generated",
        columns.PARENT_KEYS: events["parent_keys"],
        SPLIT: pl.Series(rows[SPLIT]).gather(events["position"]),
    }
    added = keys.with_system_columns(added, key, **system)
    events = events.with_columns(pl.col("position").fill_null(max(inputs.height - 1, 0)))
    schema = columns.build_common_schema([rows.schema, added.schema])
    rows = pa.concat_tables([conform_to_schema(part, schema) for part in (rows, added)])
    row_positions = pl.concat([row_positions, events.select("position", added=True)])
    order = row_positions.select(pl.arg_sort_by("position", maintain_order=True)).to_series()
    return rows.take(order.to_arrow()), row_positions[order], events
