"""`sample`: keeps a seeded random subset of the rows."""

import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params, RowOperator
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.labels import DRAW_ORDER, read_rows_with_draws
from artisan_dagster.rows.operators.native.params import (
    SEED,
    declare_enum,
    declare_param,
    declare_params,
    declare_ratio,
    raise_invalid_param,
)

_SIZE_PARAMS = ("count", "fraction")


class Sample(RowOperator):
    manifest = OperatorManifest(
        name="sample",
        version="1",
        kind="selector",
        scope="dataset",
        description="Keep a random number or fraction of the rows, in their order.",
        params_schema=declare_params(
            mode=declare_enum(
                "Mode", "Which size to use. It is needed only if both are given.", _SIZE_PARAMS
            ),
            count=declare_param(
                "integer", "Count", "How many rows to keep.", minimum=0, unit="rows"
            ),
            fraction=declare_ratio(
                "Fraction", "The share of the rows to keep, to the nearest row."
            ),
            seed=SEED,
        ),
    )

    def check_params(self, params: Params) -> None:
        _resolve_mode(params)

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        rows = read_rows_with_draws(ctx, params["seed"]).sort(DRAW_ORDER)
        size = (
            params["count"]
            if _resolve_mode(params) == "count"
            else params["fraction"] * rows.height + 0.5
        )
        size = int(min(size, rows.height))
        event = ctx.drop(
            rows[size:],
            "not_sampled",
            f"The sample is the {size:,} rows with the lowest draws.",
            statistic_name="draw",
            statistic_value=rows["draw"][size:],
        )
        return OperatorResult(None, [event])


def _resolve_mode(params: Params) -> str:
    present = [name for name in _SIZE_PARAMS if name in params]
    if (mode := params.get("mode")) and mode not in present:
        raise_invalid_param(mode, f"This param is required when mode is {mode!r}.")
    if not present:
        raise_invalid_param("count", "Set either count or fraction.")
    if not mode and len(present) > 1:
        raise_invalid_param(
            "mode", "Both count and fraction are set. Set mode, or remove one of them."
        )
    return str(mode or present[0])
