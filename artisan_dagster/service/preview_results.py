"""Applies an operator to a sample and builds the `PreviewResult`. Runs in a worker."""

import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import to_json

from artisan_dagster.llm.endpoints import Endpoint
from artisan_dagster.rows.api.events import ADDED, CHANGED, DROPPED, SPLIT_ASSIGNED
from artisan_dagster.rows.api.row_operator import Params, RowOperator, get_hook
from artisan_dagster.rows.api.run_context import OperatorRuntime
from artisan_dagster.rows.api.threshold_filter import compute_drop_mask
from artisan_dagster.rows.table import columns
from artisan_dagster.rows.table.columns import IDENTITY, OCCURRENCE, ROW_KEY
from artisan_dagster.rows.validation.invocation import (
    ApplyResult,
    apply_operator,
    compute_threshold_statistics,
)
from artisan_dagster.service import messages as m
from artisan_dagster.service.inputs import Source, load_sample

_EVENT_FIELDS = ("reason_code", "reason", "statistic_name", "statistic_text", "split")
_CONTEXT_CHARACTERS = 60
_PERCENTILES = (0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 100)

Row = dict[str, Any]


def _format_value(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return to_json(value, bytes_mode="hex", fallback=str).decode()


def _make_excerpt(text: str | None, start: int = 0) -> str | None:
    if text is None or len(text) <= m.EXCERPT_CHARACTERS:
        return text
    text = f"…{text[start:]}" if start > 0 else text
    return text if len(text) <= m.EXCERPT_CHARACTERS else f"{text[: m.EXCERPT_CHARACTERS - 1]}…"


def _keep_if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _format_column(column: pa.ChunkedArray) -> list[str | None]:
    # Python cannot represent some Arrow temporal values, so Arrow formats them.
    converted = column.cast(pa.string()) if pa.types.is_temporal(column.type) else column
    return list(map(_format_value, converted.to_pylist()))


def _format_rows(table: pa.Table, names: Sequence[str]) -> list[Row]:
    texts = {name: _format_column(table[name]) for name in names}
    return [
        {name: column[index] for name, column in texts.items()} | identity
        for index, identity in enumerate(table.select(IDENTITY).to_pylist())
    ]


def _select_excerpt_columns(
    operator: RowOperator, params: Params, content: Sequence[str]
) -> list[str]:
    """Return the columns of a row's excerpt: those that the operator reads, then `content`."""
    return list(
        dict.fromkeys(
            [*columns.get_user_columns(get_hook(operator, "columns_for")(params)), *content]
        )
    )


def _summarize_row(row: Row, excerpt_columns: Sequence[str]) -> str:
    parts = (row[name][: m.EXCERPT_CHARACTERS + 1] for name in excerpt_columns if row.get(name))
    return _make_excerpt(" | ".join(parts)) or ""


def _compare_rows(before: Row, after: Row) -> dict[str, Any]:
    """Return excerpts by column. For a long text, they start just before the first change."""
    old = {name: _make_excerpt(before[name]) for name in columns.get_user_columns(before)}
    new = {}
    for name in columns.get_user_columns(after):
        if name not in before:
            new[name] = _make_excerpt(after[name])
        elif before[name] != after[name]:
            pairs = zip(before[name] or "", after[name] or "", strict=False)
            prefix_length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            start = (
                prefix_length - _CONTEXT_CHARACTERS
                if prefix_length > m.EXCERPT_CHARACTERS - _CONTEXT_CHARACTERS
                else 0
            )
            old[name], new[name] = (
                _make_excerpt(before[name], start),
                _make_excerpt(after[name], start),
            )
    return {"before": old, "after": new}


def _build_examples(
    table: pa.Table, applied: ApplyResult, excerpt_columns: Sequence[str]
) -> m.Examples:
    def index_by_identity(rows: pa.Table) -> dict[tuple[str, int], Row]:
        formatted = _format_rows(rows, columns.get_user_columns(rows.column_names))
        return {(row[ROW_KEY], row[OCCURRENCE]): row for row in formatted}

    before, after = index_by_identity(table), index_by_identity(applied.rows)

    def build_example(event: Row) -> m.Example:
        identity, kind = (event["row_key"], event["occurrence"]), event.get("kind")
        new_identity = (
            (event["new_row_key"], event["new_occurrence"]) if kind == CHANGED else identity
        )
        old = {} if kind == ADDED else before[identity]
        new = {} if kind == DROPPED else after.get(new_identity, {})
        related = before.get((event.get("related_row_key", ""), event.get("related_occurrence", 0)))
        return m.Example(
            row_key=identity[0],
            occurrence=identity[1],
            excerpt=_summarize_row(old or new, excerpt_columns),
            statistic_value=_keep_if_finite(event.get("statistic_value")),
            threshold=json.loads(event.get("threshold") or "null"),
            related_row_key=event.get("related_row_key"),
            related_excerpt=_summarize_row(related, excerpt_columns) if related else None,
            **{name: event[name] for name in _EVENT_FIELDS if name in event},
            **_compare_rows(old, new),
        )

    events = applied.events.to_pylist()
    dropped_or_changed = {
        (e["row_key"], e["occurrence"]) for e in events if e["kind"] in (DROPPED, CHANGED)
    }
    events_by_kind = {
        "kept": [
            {"row_key": key, "occurrence": n}
            for key, n in before
            if (key, n) not in dropped_or_changed
        ],
        **{
            kind: _interleave_by_reason([event for event in events if event["kind"] == kind])
            for kind in (CHANGED, DROPPED, ADDED, SPLIT_ASSIGNED)
        },
    }
    return m.Examples(
        **{
            kind: list(map(build_example, group[: m.MAX_EXAMPLES]))
            for kind, group in events_by_kind.items()
        }
    )


def _interleave_by_reason(events: list[Row]) -> list[Row]:
    """Order `events` round-robin by reason, so that a rare reason is among the first examples."""
    seen: Counter[tuple[str, str]] = Counter()

    def rank_within_reason(event: Row) -> int:
        seen[reason := (event["reason_code"], event["split"])] += 1
        return seen[reason]

    return sorted(events, key=rank_within_reason)


def _compute_preview(
    operator: RowOperator,
    params: Params,
    table: pa.Table,
    content: list[str],
    runtime: OperatorRuntime,
) -> dict[str, Any]:
    applied = apply_operator(operator, params, table, content, runtime)
    counts = dict(applied.counts)
    return {
        "reasons": counts.pop("reasons"),
        "counts": counts,
        "examples": _build_examples(
            table, applied, _select_excerpt_columns(operator, params, content)
        ),
        "report": json.loads(
            json.dumps(applied.report, ensure_ascii=False).encode(errors="replace")
        ),
    }


def _compute_statistics(
    operator: RowOperator,
    params: Params,
    table: pa.Table,
    content: list[str],
    runtime: OperatorRuntime,
) -> dict[str, Any]:
    statistics = compute_threshold_statistics(operator, params, table, content, runtime)
    rows = _format_rows(
        table, excerpt_columns := _select_excerpt_columns(operator, params, content)
    )
    thresholds = []
    for spec in operator.manifest.thresholds:
        # JSON has no infinity, and a null would count as dropped by both `below` and `above`.
        numbers = statistics[spec.statistic].clip(-sys.float_info.max, sys.float_info.max)
        non_null, current = numbers[~np.isnan(numbers)], params.get(spec.param)
        percentiles = (
            np.percentile(non_null, _PERCENTILES, method="nearest").tolist()
            if len(non_null)
            else []
        )
        threshold = m.Threshold(
            **dict(spec),
            current=current,
            constant=len(set(non_null)) < 2,
            dropped=None
            if current is None
            else int(compute_drop_mask(numbers, spec, current).sum()),
            percentiles=dict(zip(map(str, _PERCENTILES), percentiles, strict=False)),
            values=[
                m.Value(
                    row_key=row[ROW_KEY],
                    occurrence=row[OCCURRENCE],
                    value=_keep_if_finite(number),
                    excerpt=_summarize_row(row, excerpt_columns),
                )
                for row, number in zip(rows, numbers.tolist(), strict=True)
            ],
        )
        thresholds.append(threshold)
    return {"thresholds": thresholds}


def compute_preview_result(
    kind: str,
    operator: RowOperator,
    params: Params,
    source: Source,
    size: int,
    seed: int,
    endpoint: Endpoint | None,
) -> m.PreviewResult:
    """Compute a preview or statistics. Both use the same sample for a given `size` and `seed`."""
    table, sample = load_sample(source, size, seed)
    compute_fields = _compute_preview if kind == "preview" else _compute_statistics
    with ExitStack() as stack:
        proxy = None
        if endpoint:
            from artisan_dagster.rows.steps.model_session import open_model_proxy

            proxy = stack.enter_context(
                open_model_proxy(endpoint, operator.manifest, params, table, sample=True)
            )
        runtime = OperatorRuntime(seed=seed, sample=True, endpoint=proxy)
        fields = compute_fields(operator, params, table, sample.content_columns, runtime)
    return m.PreviewResult(
        sample=sample, within_sample_only=operator.manifest.scope == "dataset", **fields
    )
