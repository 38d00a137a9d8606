"""Converts a filter's statistics and thresholds to drop events.

A run and the screen's threshold control both use `compute_statistics`, so they always agree.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.events import Events, Rows, get_identities
from artisan_dagster.rows.api.manifest import ThresholdSpec
from artisan_dagster.rows.api.row_operator import OperatorResult, Params, RowOperator
from artisan_dagster.rows.api.run_context import RunContext


def to_statistic_series(values: Any) -> pl.Series:
    """Convert `values` to Float64, with NaN as null."""
    numbers = pl.Series(values=values, strict=False).cast(pl.Float64)
    return numbers.fill_nan(None) if numbers.is_nan().any() else numbers


def compute_drop_mask(values: Any, spec: ThresholdSpec, limit: float) -> pl.Series:
    """Return a mask of the `values` that the threshold drops: those past `limit`, and nulls."""
    numbers = to_statistic_series(values)
    mask = numbers < float(limit) if spec.drop_when == "below" else numbers > float(limit)
    return mask.fill_null(True)


def create_threshold_drops(
    rows: Rows,
    statistics: Mapping[str, Any],
    params: Params,
    ctx: RunContext,
    reason_code: str,
    *,
    statistic_text: pl.Series | None = None,
) -> list[Events]:
    """Drop each row at the first of the manifest's thresholds that it fails.

    A threshold whose param has no value drops nothing. `statistic_text` has a value for each row.
    """
    row_identities, events = get_identities(rows), []
    remaining = pl.repeat(True, row_identities.height, eager=True)
    for spec in ctx.manifest.thresholds:
        if (limit := params.get(spec.param)) is None:
            continue
        values = to_statistic_series(statistics[spec.statistic])
        failed = compute_drop_mask(values, spec, limit) & remaining
        remaining &= ~failed
        if not failed.any():
            continue
        values = values.filter(failed)
        reason = (
            pl.when(values.is_null())
            .then(pl.lit(f"The row has no {spec.statistic} to compare with {spec.param}."))
            .otherwise(pl.lit(f"The row's {spec.statistic} is {spec.drop_when} {spec.param}."))
        )
        events.append(
            ctx.drop(
                row_identities.filter(failed),
                reason_code,
                pl.select(reason).to_series(),
                statistic_name=spec.statistic,
                statistic_value=values,
                statistic_text=None if statistic_text is None else statistic_text.filter(failed),
                threshold=limit,
                comparator="<" if spec.drop_when == "below" else ">",
            )
        )
    return events


def check_threshold_ranges(specs: Sequence[ThresholdSpec], params: Params) -> None:
    """Raise `params_invalid` if the lower bound of a range exceeds its upper bound."""
    for spec in specs:
        low, high = params.get(spec.param), params.get(spec.pair_param or "")
        if spec.drop_when == "below" and low is not None and high is not None and low > high:
            message = f"{low} is above {spec.pair_param}, which is {high}. No row could pass."
            errors = [{"pointer": f"/{spec.param}", "message": message}]
            raise OperatorError("params_invalid", f"{spec.param}: {message}", {"errors": errors})


class ThresholdFilter(RowOperator):
    """A filter that needs only a manifest with thresholds, a reason code and `compute_statistics`.

    Example:
        class FewLinks(ThresholdFilter):
            manifest = OperatorManifest(
                name="few_links", version="1", kind="filter", params_schema=...,
                thresholds=[{"param": "max_links", "statistic": "links", "drop_when": "above"}],
            )
            reason_code = "too_many_links"

            def compute_statistics(self, batch, params, ctx):
                return {"links": pyarrow.compute.count_substring(batch["text"], "://")}
    """

    reason_code: str

    def check_params(self, params: Params) -> None:
        check_threshold_ranges(self.manifest.thresholds, params)

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        statistics = self.compute_statistics(batch, params, ctx)
        events = create_threshold_drops(batch, statistics, params, ctx, self.reason_code)
        return OperatorResult(None, events)
