"""Builds the asset page metadata of a row table or of its row events."""

import json

import dagster as dg

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.records import StepRecord, Stream
from artisan_dagster.core.redaction import MASK
from artisan_dagster.orchestration import charts
from artisan_dagster.orchestration.metadata_values import Metadata, build_table
from artisan_dagster.rows.registry.screen_url import build_screen_url
from artisan_dagster.rows.table.columns import SPLIT, get_user_columns
from artisan_dagster.rows.table.row_table import RowTable
from artisan_dagster.store.store import Store

_MAX_ROWS, _MAX_COLUMNS, _MAX_REASONS = 5, 12, 50
_MAX_REPORT_BYTES = 100_000
_COUNTS = ("in", "changed", "added", "dropped", "out")
_EVENT_COLUMNS = ["kind", "row_key", "reason_code", "reason", "statistic_name", "statistic_value"]


def build_row_metadata(store: Store, record: StepRecord, stream: Stream) -> Metadata:
    rows = RowTable(store.catalog, stream, store.history)
    inner = {step["step_id"] for step in record.metadata.get("inner_steps", ())}
    # `record` is already published, so `rows.steps` includes it.
    records = [step for step in rows.steps if step.step_id in (record.step_id, *inner)]
    entries: Metadata = {"dagster/row_count": rows.num_rows, "shards": stream.count}
    counts = [step.metadata["rows"] for step in records]
    if counts:
        entries["rows in"] = counts[0]["rows_in"]
        for name in ("changed", "added", "dropped"):
            entries[f"rows {name}"] = sum(count[f"rows_{name}"] for count in counts)
    reasons = [
        {"step": step.step_key, "reason": code, "rows": dropped}
        for step in records
        for code, dropped in step.metadata["rows"]["reasons"].items()
    ]
    if reasons:
        entries["drop reasons"] = build_table(reasons[:_MAX_REASONS])
    if funnel := rows.funnel():
        max_rows = max(max(step["rows_in"], step["rows_out"]) for step in funnel)
        entries["funnel"] = build_table(
            {"step": step["step"], "operator": step["operator"]}
            | {name: step[f"rows_{name}"] for name in _COUNTS}
            | {"share": charts.render_bar(step["rows_out"], max_rows or 1)}
            for step in funnel
        )
    for step in records:
        if (report := step.metadata.get("report")) and len(json.dumps(report)) < _MAX_REPORT_BYTES:
            entries[f"report of {step.step_key}"] = dg.MetadataValue.json(report)
    entries["operators screen"] = dg.MetadataValue.url(_build_step_url(record, stream))
    return entries | _build_preview(rows, stream)


def _build_step_url(record: StepRecord, stream: Stream) -> str:
    """Return the screen URL for the step's operator and input, or for a recipe's output table."""
    name, _, version = record.metadata.get("rows", {}).get("operator", "").partition("@")
    if not version:
        return build_screen_url(table_id=stream.stream_id if stream.role == "rows" else None)
    params = {key: value for key, value in record.params.items() if value not in (None, MASK)}
    return build_screen_url(name, version, record.wired[0].stream_id, params)


def _build_preview(rows: RowTable, stream: Stream) -> Metadata:
    names = get_user_columns(rows.schema.names)
    columns = [dg.TableColumn(name, str(rows.schema.field(name).type)) for name in names[:200]]
    entries: Metadata = {"dagster/column_schema": dg.TableSchema(columns)}
    if rows.num_rows:
        events = stream.artifact_type == ArtifactTypes.ROW_EVENTS
        preview_columns = _EVENT_COLUMNS if events else [*names[:_MAX_COLUMNS], SPLIT]
        first = rows.take(range(min(_MAX_ROWS, rows.num_rows)), preview_columns).to_pylist()
        entries["preview"] = build_table(
            {name: "" if value is None else str(value) for name, value in row.items()}
            for row in first
        )
    return entries
