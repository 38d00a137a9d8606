"""Builds the metadata on an asset's page. Its size is independent of the item count.

User text goes in tables, text values and code blocks, so it is never interpreted as Markdown.
"""

import csv
import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

import dagster as dg
import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.records import Persistence, Status, StepRecord, Stream
from artisan_dagster.curators.filter import Filter
from artisan_dagster.orchestration import charts
from artisan_dagster.orchestration.metadata_values import (
    Metadata,
    build_code_block,
    build_table,
    truncate_text,
)
from artisan_dagster.orchestration.output import StepOutput
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.store import Store

_MAX_ROWS, _MAX_COLUMNS, _MAX_FAILURES = 5, 12, 20
_SAMPLE_SIZE, _MAX_METRIC_KEYS, _MAX_HISTOGRAMS = 10_000, 24, 4
_HEAD_BYTES = 4096


def build_output_metadata(output: StepOutput) -> Metadata:
    """Return the counts, provenance and content preview of a published output."""
    record, stream, result = output.commit.record, output.stream, output.result
    entries: Metadata = {
        "dagster/row_count": stream.count,
        "summary": result.summary(),
        "executed": record.executed_count,
        "cached": record.cached_count,
        "failed": record.failed_count,
    }
    if record.status == Status.SKIPPED:
        entries["summary"] = "skipped: an input is empty"
    if result.reasons:
        entries["why it ran"] = truncate_text("; ".join(result.reasons), 2000)
    entries |= build_failure_metadata(output.store, record) | build_slurm_metadata(record)
    entries |= {"operation": record.operation, "code version": record.code_version or "not run"}
    if record.params:
        entries["params"] = _build_params_value(record.params)
    if upstream := _list_upstream_streams(record):
        entries["upstream"] = build_table(upstream)
    diagnostics = record.metadata.get("diagnostics")
    if record.operation == Filter.name and diagnostics:
        stages = diagnostics["funnel"]
        entries["funnel"] = build_table(
            {"criterion": stage["label"], "removed": stage["eliminated"], "kept": stage["count"]}
            | {"share": charts.render_bar(stage["count"], stages[0]["count"])}
            for stage in stages
        )
    if stream.count and stream.artifact_type in (ArtifactTypes.ROWS, ArtifactTypes.ROW_EVENTS):
        # Imported here so that pipelines without row steps do not load the rows package.
        from artisan_dagster.orchestration.row_metadata import build_row_metadata

        entries |= build_row_metadata(output.store, record, stream)
    elif stream.count and stream.fate == Persistence.STORED:
        entries |= _build_content_metadata(output.store.catalog, stream)
    if inner := record.metadata.get("inner_steps"):
        entries["inner steps"] = build_table(
            {"step": step["step_name"], "status": str(step["status"])}
            | {name: step[f"{name}_count"] for name in ("total", "executed", "cached", "failed")}
            for step in inner
        )
    return entries | {
        "stream": stream.stream_id,
        "step id": record.step_id,
        "store": dg.MetadataValue.path(output.store.root),
        "delta version": output.commit.version,
    }


def _build_params_value(params: dict[str, Any]) -> dg.MetadataValue[Any]:
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in params.items()}
    # Dagster's UI cannot parse JSON that contains NaN or Infinity.
    return dg.MetadataValue.json(
        {
            name: json.loads(text, parse_constant=str)
            if len(text) < 2000
            else truncate_text(text, 2000)
            for name, text in texts.items()
        }
    )


def _list_upstream_streams(record: StepRecord) -> list[dict[str, Any]]:
    roles = [*record.inputs.items(), ("(implicit)", record.implicit_inputs)]
    return [
        {
            "input": role,
            "from": f"{s.step_key} / {s.role}" if s.step_id else s.artifact_type,
            "items": s.count,
            "stream": s.stream_id,
        }
        for role, streams in roles
        for s in streams
    ]


def build_failure_metadata(store: Store, record: StepRecord) -> Metadata:
    """List the first failed items, with the traceback and log of the first."""
    if not record.failed_count:
        return {}
    inner = [step["step_id"] for step in record.metadata.get("inner_steps", ())]
    is_step_failure = pl.col("step_id").is_in([record.step_id, *inner])
    first = store.catalog.read(
        "failures", lambda rows: rows.filter(is_step_failure).head(_MAX_FAILURES)
    )
    if first.is_empty():
        return {}
    first = first.sort("item")
    count_suffix = (
        f" ({first.height} of {record.failed_count:,})" if first.height == _MAX_FAILURES else ""
    )
    entries = {
        f"failed items{count_suffix}": build_table(
            first.select("item", "error").iter_rows(named=True)
        )
    }
    for part in ("traceback", "log"):
        if text := first[part][0]:
            entries[f"first {part}"] = build_code_block(text[-4000:])
    return entries


def build_slurm_metadata(record: StepRecord) -> Metadata:
    """List the step's Slurm jobs and the tasks that ended early, with the log of the first."""
    report, entries = record.metadata.get("slurm", {}), {}
    if jobs := report.get("jobs"):
        entries["slurm jobs"] = build_table(
            job | {"reattached": str(job["reattached"])} for job in jobs[:_MAX_FAILURES]
        )
    if ended := report.get("ended_early"):
        rows = (
            {name: task[name] for name in ("job_id", "state", "why")}
            for task in ended[:_MAX_FAILURES]
        )
        entries["slurm tasks that ended early"] = build_table(rows)
        entries["slurm log"] = build_code_block(ended[0]["log"])
    return entries


def _build_content_metadata(catalog: Catalog, stream: Stream) -> Metadata:
    ids = catalog.read_stream(stream)
    first = catalog.describe_artifacts(ids.head(_MAX_ROWS), "name", "extension", "size_bytes")
    preview = first.select(
        name=pl.col("name") + pl.col("extension"), bytes="size_bytes", id="artifact_id"
    )
    entries = {"preview": build_table(preview.iter_rows(named=True))}
    if stream.artifact_type == ArtifactTypes.METRIC:
        return _summarize_metrics(catalog, ids) | entries
    return entries | _preview_first_item(catalog, ids.head(1))


def _preview_first_item(catalog: Catalog, ids: pl.Series) -> Metadata:
    for record in catalog.iter_records(ids):
        head = (record.content or b"")[:_HEAD_BYTES]
        if record.path and record.artifact_type != ArtifactTypes.FILE_REF:
            with open(record.path, "rb") as file:
                head = file.read(_HEAD_BYTES)
        if not head or b"\0" in head:
            return {}
        lines = head.decode("utf-8-sig", errors="replace").splitlines()
        if delimiter := {".csv": ",", ".tsv": "\t"}.get(record.extension.lower()):
            complete_lines = lines if len(head) < _HEAD_BYTES else lines[:-1]
            rows = list(
                islice(filter(any, csv.reader(complete_lines, delimiter=delimiter)), _MAX_ROWS + 1)
            )
            if len(rows) > 1 and _is_table(rows):
                cells = (dict(zip(rows[0][:_MAX_COLUMNS], row, strict=False)) for row in rows[1:])
                return {"first item": build_table(cells)}
        return {
            "first item": build_code_block("\n".join(map(truncate_text, lines[: 2 * _MAX_ROWS])))
        }
    return {}


def _is_table(rows: Sequence[Sequence[str]]) -> bool:
    return {len(row) for row in rows} == {len(set(rows[0]))}


def _summarize_metrics(catalog: Catalog, ids: pl.Series) -> Metadata:
    sample = ids.gather_every(-(-len(ids) // _SAMPLE_SIZE))
    keys = (
        catalog.read_metric_values(sample.head(20))["key"]
        .unique()
        .sort()
        .head(_MAX_METRIC_KEYS)
        .to_list()
    )
    values = catalog.read_metric_values(sample, keys).select(
        "key", number=pl.coalesce("number", pl.col("boolean").cast(pl.Float64))
    )
    groups = values.filter(pl.col("number").is_finite()).sort("key").partition_by("key")
    columns = {group["key"][0]: group["number"] for group in groups}
    if not columns:
        return {}
    sample_suffix = f" (sample of {len(sample):,})" if len(sample) < len(ids) else ""
    statistics = ("min", "median", "mean", "max")
    entries = {
        f"metrics{sample_suffix}": build_table(
            {"metric": key, "count": len(column)}
            | {name: f"{getattr(column, name)():.6g}" for name in statistics}
            for key, column in columns.items()
        )
    }
    varied = [(key, column) for key, column in columns.items() if column.n_unique() > 1]
    return entries | {
        f"histogram: {truncate_text(key, 60)}": charts.render_histogram(column)
        for key, column in varied[:_MAX_HISTOGRAMS]
    }
