"""`dedup_exact`: keeps the first row of each set of exact duplicates."""

import numpy as np
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.duplicates import DuplicateIndex
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_param,
    declare_params,
)


class DedupExact(ColumnOperator):
    manifest = OperatorManifest(
        name="dedup_exact",
        version="1",
        kind="deduplicator",
        scope="dataset",
        description="Keep the first of the rows that are equal, within each split.",
        params_schema=declare_params(
            column=COLUMN,
            collapse_whitespace=declare_param(
                "boolean",
                "Collapse whitespace",
                "Compare as if each run of whitespace were one space.",
                default=False,
            ),
        ),
    )

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        duplicates = DuplicateIndex.read(
            ctx, params.get("column"), collapse=params["collapse_whitespace"]
        )
        first_indices = duplicates.find_first_indices()
        dropped = np.flatnonzero(first_indices != np.arange(len(first_indices)))
        event = ctx.drop(
            duplicates.rows[dropped],
            "exact_duplicate",
            "An earlier row is the same.",
            statistic_name="copies",
            statistic_value=np.bincount(first_indices)[first_indices[dropped]],
            related=duplicates.rows[first_indices[dropped]],
        )
        return OperatorResult(None, [event], report=duplicates.build_report())
