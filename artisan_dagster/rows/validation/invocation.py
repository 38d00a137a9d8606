"""Invokes an operator on rows and validates its result, for both runs and previews."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.arrow_casts import conform_to_schema
from artisan_dagster.rows.api.events import ADDED, CHANGED, DROPPED, SPLIT_ASSIGNED, get_identities
from artisan_dagster.rows.api.manifest import Kind
from artisan_dagster.rows.api.row_operator import (
    OperatorResult,
    Params,
    RowOperator,
    check_operator,
    get_hook,
    resolve_operator_params,
)
from artisan_dagster.rows.api.run_context import (
    BATCH_ROWS,
    InputReader,
    OperatorRuntime,
    RunContext,
    SingleRowRequired,
)
from artisan_dagster.rows.table import columns, json_text, keys
from artisan_dagster.rows.table.columns import OCCURRENCE, ROW_KEY
from artisan_dagster.rows.validation.operator_result import (
    NARROW_COLUMNS,
    ValidatedBatch,
    validate_result,
)

_DEFAULT_RUNTIME = OperatorRuntime()


@dataclass(frozen=True)
class ApplyResult:
    """An operator's validated result on one table.

    `positions` holds each output row's index in the input, or -1 if the row was added.
    """

    rows: pa.Table
    positions: np.ndarray
    events: pa.Table
    report: dict[str, Any] | None
    counts: dict[str, Any]


def apply_operator(
    operator: RowOperator,
    params: Params | None,
    table: pa.Table,
    content_columns: Sequence[str],
    runtime: OperatorRuntime = _DEFAULT_RUNTIME,
) -> ApplyResult:
    """Run `operator` on `table` in memory, as a recipe would. Missing system columns are added.

    Example:
        applied = apply_operator(NoShouting(), {}, pyarrow.table({"text": ["HI", "hi"]}), ["text"])
        assert applied.counts["reasons"] == {"shouting": 1}
    """
    table = _ensure_identities(table, content_columns)
    invoker = OperatorInvoker(operator, params, content_columns, runtime)
    if operator.manifest.scope == "dataset":
        validated = invoker.run_on_dataset(InputReader.from_table(table))
    else:
        validated = invoker.run_on_rows(table)
    rows, events = materialize_rows(validated, table), validated.events.drop("position")
    occurrences = pl.Series(rows[OCCURRENCE])
    new = keys.allocate_occurrences(
        pl.Series(rows[ROW_KEY]).filter(occurrences.is_null()), get_identities(table)
    )
    rows = columns.with_column(rows, OCCURRENCE, fill_occurrences(occurrences, new).to_arrow())
    position = pl.when("added").then(-1).otherwise(pl.col("position").cast(pl.Int64))
    return ApplyResult(
        rows,
        validated.row_positions.select(position).to_series().to_numpy(),
        events.with_columns(fill_event_occurrences(events, new)).to_arrow(),
        validated.report,
        count_rows(events, table.num_rows),
    )


def compute_threshold_statistics(
    operator: RowOperator,
    params: Params | None,
    table: pa.Table,
    content_columns: Sequence[str],
    runtime: OperatorRuntime = _DEFAULT_RUNTIME,
) -> dict[str, np.ndarray]:
    """Return the per-row values of each threshold statistic. A missing value is NaN."""
    table, manifest = _ensure_identities(table, content_columns), check_operator(operator)
    if not manifest.thresholds:
        raise OperatorError("no_threshold", f"{manifest.ref} has no threshold.")
    invoker = OperatorInvoker(operator, params, content_columns, runtime)
    names = dict.fromkeys(spec.statistic for spec in manifest.thresholds)
    if not (invoker.can_run(table) and table.num_rows):
        return {name: np.empty(0) for name in names}
    table = invoker.decode_rows(table)
    with invoker.open_context(InputReader.from_table(table)) as ctx:
        statistics = operator.compute_statistics(table, invoker.params, ctx)
    for name in names:
        if not isinstance(statistics, Mapping) or len(statistics.get(name, ())) != table.num_rows:
            message = f"compute_statistics of {manifest.ref} must return {name!r} for every row."
            raise OperatorError("statistics_missing", message, {"statistic": name})
    return {
        name: pl.Series(values=statistics[name], strict=False).cast(pl.Float64).to_numpy()
        for name in names
    }


def _ensure_identities(table: pa.Table, content_columns: Sequence[str]) -> pa.Table:
    has_system_columns = set(columns.SYSTEM_SCHEMA.names) <= set(table.column_names)
    return table if has_system_columns else keys.assign_identities(table, content_columns)


class OperatorInvoker:
    """Invokes one operator with validated params, and validates each result."""

    def __init__(
        self,
        operator: RowOperator,
        params: Params | None,
        content_columns: Sequence[str],
        runtime: OperatorRuntime,
    ) -> None:
        self.operator, self.manifest = operator, check_operator(operator)
        get_hook(operator, "check_ready")()
        self.params = resolve_operator_params(operator, params)
        self.content_columns, self.runtime = content_columns, runtime
        declared = [spec.name for spec in self.manifest.input_columns if spec.required]
        self.required_columns = [*declared, *get_hook(operator, "columns_for")(self.params)]
        # A generator copies values into new rows, where their original types would be lost.
        self._decodes_json = not (
            getattr(operator, "reads_json_text", False) or self.manifest.kind == Kind.GENERATOR
        )

    def decode_rows(self, rows: pa.Table) -> pa.Table:
        """Return `rows` as the operator receives them."""
        return json_text.decode_table(rows) if self._decodes_json else rows

    def open_context(self, source: pa.Table | InputReader) -> closing[RunContext]:
        ctx = RunContext(self.manifest, self.content_columns, self.runtime, source)
        ctx.check_cancel()
        return closing(ctx)

    def can_run(self, source: pa.Table | InputReader) -> bool:
        """Return whether `source` has the required columns. Raise if not, unless it is empty.

        An earlier step that would add a column is not invoked for empty input.
        """
        if source.num_rows:
            columns.require_columns(source.schema.names, self.required_columns)
        return set(self.required_columns) <= set(source.schema.names)

    def run_on_dataset(self, reader: InputReader) -> ValidatedBatch:
        empty = pa.Table.from_batches([], reader.schema)
        if not self.can_run(reader):
            return self.run_on_rows(empty)
        with self.open_context(reader.map_batches(self.decode_rows)) as ctx:
            result = self.operator.run(self.decode_rows(empty), self._copy_params(), ctx)
            return validate_result(result, ctx, reader.read_all, json_decoded=self._decodes_json)

    def run_on_rows(self, table: pa.Table) -> ValidatedBatch:
        """Invoke the operator once per batch of `table`, or once per row if it uses `ctx.rng`."""
        try:
            return _concat_batches(list(self._run_batches(table, BATCH_ROWS)))
        except SingleRowRequired:
            return _concat_batches(list(self._run_batches(table, 1)))

    def _run_batches(
        self, table: pa.Table, batch_size: int
    ) -> Iterator[tuple[pa.Table, ValidatedBatch]]:
        for start in range(0, max(table.num_rows, 1), batch_size):
            batch, result = table.slice(start, batch_size), OperatorResult(None)
            with self.open_context(decoded := self.decode_rows(batch)) as ctx:
                if self.can_run(batch) and batch.num_rows:
                    result = self.operator.run(decoded, self._copy_params(), ctx)
                validated = validate_result(
                    result,
                    ctx,
                    InputReader.from_table(batch).read_all,
                    json_decoded=self._decodes_json,
                )
            yield (
                batch,
                replace(
                    validated, report={"batches": [validated.report]} if validated.report else None
                ),
            )

    def _copy_params(self) -> dict[str, Any]:
        return {name: v.copy() if isinstance(v, list) else v for name, v in self.params.items()}


def _concat_batches(parts: list[tuple[pa.Table, ValidatedBatch]]) -> ValidatedBatch:
    if len(parts) == 1:
        return parts[0][1]
    rewritten = any(validated.rewritten for _, validated in parts)
    tables = [
        materialize_rows(validated, batch) if rewritten else validated.rows
        for batch, validated in parts
    ]
    tables = [table for table in tables if table.num_rows] or tables[:1]
    schema = columns.build_common_schema(table.schema for table in tables)
    shifts = [pl.col("position") + index * parts[0][0].num_rows for index in range(len(parts))]
    shifted = [(validated, shift) for (_, validated), shift in zip(parts, shifts, strict=True)]
    return replace(
        parts[0][1],
        rows=pa.concat_tables(conform_to_schema(table, schema) for table in tables),
        row_positions=pl.concat(
            validated.row_positions.with_columns(shift) for validated, shift in shifted
        ),
        events=pl.concat(validated.events.with_columns(shift) for validated, shift in shifted),
        rewritten=rewritten,
        report=merge_reports([validated.report for _, validated in parts]),
    )


def merge_reports(reports: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """Merge per-batch reports. A single report, as in dataset scope, is returned unchanged."""
    present = [report for report in reports if report is not None]
    if len(present) < 2:
        return next(iter(present), None)
    return {"batches": [batch_report for report in present for batch_report in report["batches"]]}


def materialize_rows(validated: ValidatedBatch, before: pa.Table) -> pa.Table:
    """Return the output rows with all columns, taken from `before` unless rewritten."""
    if validated.rewritten:
        return validated.rows
    rows = before.take(validated.row_positions["position"].to_arrow())
    for name in NARROW_COLUMNS:
        rows = columns.with_column(rows, name, validated.rows[name])
    return rows


def fill_occurrences(
    occurrences: pl.Series, new: pl.Series, mask: pl.Series | None = None
) -> pl.Series:
    """Write `new` where `mask` is true, by default where `occurrences` is null."""
    indices = (occurrences.is_null() if mask is None else mask).arg_true()
    return occurrences.clone().scatter(indices, new) if len(indices) else occurrences


def fill_event_occurrences(events: pl.DataFrame, new: pl.Series) -> list[pl.Series]:
    """Return the `occurrence` and `new_occurrence` columns of `events`, completed from `new`.

    `new` holds the occurrences of the re-keyed and added rows, in the order of their events.
    """
    unnumbered = events["kind"].is_in([CHANGED, ADDED]) & events["new_occurrence"].is_null()
    new_occurrences = fill_occurrences(events["new_occurrence"], new, unnumbered)
    return [
        events["occurrence"].zip_with(events["kind"] != ADDED, new_occurrences),
        new_occurrences,
    ]


def count_rows(events: pl.DataFrame, rows_in: int) -> dict[str, Any]:
    """Count rows by outcome, and dropped rows by reason."""
    kinds = Counter(dict(events["kind"].value_counts().rows()))
    reasons = events["reason_code"].filter(events["kind"] == DROPPED).value_counts()
    return {
        "rows_in": rows_in,
        "rows_kept": rows_in - kinds[DROPPED] - kinds[CHANGED],
        "rows_changed": kinds[CHANGED],
        "rows_dropped": kinds[DROPPED],
        "rows_added": kinds[ADDED],
        "rows_split_assigned": kinds[SPLIT_ASSIGNED],
        "rows_out": rows_in - kinds[DROPPED] + kinds[ADDED],
        "reasons": dict(sorted(reasons.rows())),
    }
