"""The store's tables. `docs/store.md` describes every column."""

from pathlib import Path

import polars as pl

from artisan_dagster.storage.delta_table import Table, TableSpec

FORMAT_VERSION = 1

_TIME = pl.Datetime("us", "UTC")
_TEXT, _INT, _IDS = pl.String(), pl.Int64(), pl.List(pl.String)

SCHEMAS: dict[str, dict[str, pl.DataType]] = {
    "contents": {"content_hash": _TEXT, "content": pl.Binary()},
    "metrics": {
        "artifact_id": _TEXT,
        "key": _TEXT,
        "number": pl.Float64(),
        "text": _TEXT,
        "boolean": pl.Boolean(),
    },
    "locations": {"artifact_id": _TEXT, "path": _TEXT, "seen_at": _TIME},
    "file_hashes": {"file_state": _TEXT, "content_hash": _TEXT},
    "discarded": {"artifact_id": _TEXT, "parents": _IDS, "aggregate": pl.Boolean()},
    "artifacts": {
        "artifact_id": _TEXT,
        "artifact_type": _TEXT,
        "name": _TEXT,
        "extension": _TEXT,
        "content_hash": _TEXT,
        "size_bytes": _INT,
        "metadata": _TEXT,
        "fields": pl.Binary(),
        "step_number": _INT,
        "parents": _IDS,
        "aggregate": pl.Boolean(),
        "occurrence": _INT,
    },
    "executions": {
        "unit_key": _TEXT,
        "recipe": _TEXT,
        "step_id": _TEXT,
        "roles": _IDS,
        "outputs": _IDS,
        "finished_at": _TIME,
        "seconds": pl.Float64(),
        "log": _TEXT,
        "metadata": _TEXT,
    },
    "failures": {
        "step_id": _TEXT,
        "unit_key": _TEXT,
        "recipe": _TEXT,
        "item": _TEXT,
        "error": _TEXT,
        "traceback": _TEXT,
        "log": _TEXT,
        "artifact_ids": _IDS,
    },
    "row_events": {
        "events_id": _TEXT,
        "position": _INT,
        "operator": _TEXT,
        "kind": _TEXT,
        "row_key": _TEXT,
        "occurrence": _INT,
        "new_row_key": _TEXT,
        "new_occurrence": _INT,
        "related_row_key": _TEXT,
        "related_occurrence": _INT,
        "parent_keys": _IDS,
        "split": _TEXT,
        "reason_code": _TEXT,
        "reason": _TEXT,
        "statistic_name": _TEXT,
        "statistic_value": pl.Float64(),
        "statistic_text": _TEXT,
        "threshold": _TEXT,
    },
    "streams": {"stream_id": _TEXT, "position": _INT, "artifact_id": _TEXT},
    "steps": {
        "step_id": _TEXT,
        "run_id": _TEXT,
        "pipeline": _TEXT,
        "partition": _TEXT,
        "orchestrator": _TEXT,
        "parent_id": _TEXT,
        "step_number": _INT,
        "step_name": _TEXT,
        "step_key": _TEXT,
        "operation": _TEXT,
        "code_version": _TEXT,
        "recipe": _TEXT,
        "cache_key": _TEXT,
        "skip_cache": pl.Boolean(),
        "status": _TEXT,
        "total_count": _INT,
        "executed_count": _INT,
        "cached_count": _INT,
        "failed_count": _INT,
        "started_at": _TIME,
        "finished_at": _TIME,
        "params": _TEXT,
        "key_parts": _TEXT,
        "inputs": _TEXT,
        "implicit_inputs": _TEXT,
        "outputs": _TEXT,
        "metadata": _TEXT,
    },
    "runs": {"run_id": _TEXT, "pipeline": _TEXT, "status": _TEXT, "finished_at": _TIME},
    "evicted": {"content_hash": _TEXT, "evicted_at": _TIME},
    "dagster_outputs": {
        "run_id": _TEXT,
        "output": _TEXT,
        "asset_key": _TEXT,
        "partition": _TEXT,
        "step_id": _TEXT,
        "role": _TEXT,
        "published_at": _TIME,
    },
}

HELD_TABLES = ("contents", "metrics", "artifacts")
"""The tables that also exist in `staging/held/`, for a composite's intermediates."""

_KEY_COLUMNS = {
    "contents": "content_hash",
    "artifacts": "artifact_id",
    "metrics": "artifact_id",
    "discarded": "artifact_id",
    "executions": "unit_key",
}
_SORT_COLUMNS = {
    "executions": "recipe",
    "streams": "stream_id",
    "failures": "step_id",
    "row_events": "events_id",
}


def open_table(path: Path) -> Table:
    """Return the table in the directory `path`, whose name selects the schema. It reads nothing."""
    name = path.name
    return Table(path, TableSpec(SCHEMAS[name], _KEY_COLUMNS.get(name), _SORT_COLUMNS.get(name)))
