"""`ngram_repetition`: filters rows by the ratio of repeated word n-grams."""

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest, ThresholdSpec
from artisan_dagster.rows.api.row_operator import Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.api.threshold_filter import ThresholdFilter
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_param,
    declare_params,
    declare_ratio,
)
from artisan_dagster.rows.operators.native.shingles import count_distinct_hashes, tokenize_words
from artisan_dagster.rows.operators.native.texts import get_row_text


class NgramRepetition(ColumnOperator, ThresholdFilter):
    manifest = OperatorManifest(
        name="ngram_repetition",
        version="1",
        kind="filter",
        description="Drop rows in which too many word n-grams repeat an earlier one.",
        params_schema=declare_params(
            column=COLUMN,
            n=declare_param(
                "integer",
                "N-gram size",
                "Words in an n-gram.",
                default=3,
                minimum=1,
                maximum=64,
                unit="words",
            ),
            max_ratio=declare_ratio(
                "Maximum ratio",
                "Rows with a larger share of repeats are dropped.",
                default=0.5,
                hint="A text said twice is just under 0.5",
            ),
        ),
        thresholds=[
            ThresholdSpec(
                param="max_ratio", statistic="repetition_ratio", unit="ratio", drop_when="above"
            )
        ],
    )
    reason_code = "ngram_repetition"

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> dict[str, pl.Series]:
        text = get_row_text(batch, params.get("column"), ctx.content_columns)
        grams = (block.hash_shingles(params["n"]) for block in tokenize_words(text))
        ratios = [(g.counts - count_distinct_hashes(g)) / np.maximum(g.counts, 1) for g in grams]
        return {"repetition_ratio": pl.Series(np.concatenate(ratios)).set(text.is_null(), None)}
