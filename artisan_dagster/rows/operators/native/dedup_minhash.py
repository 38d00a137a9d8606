"""`dedup_minhash`: drops each near-duplicate of an earlier row that is kept.

Similarity is not treated as transitive, so a dropped row always meets `threshold` with its survivor.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native import minhash
from artisan_dagster.rows.operators.native.duplicates import DuplicateIndex
from artisan_dagster.rows.operators.native.params import COLUMN, ColumnOperator, declare_params

_MAX_ROUNDS = 8


class DedupMinhash(ColumnOperator):
    manifest = OperatorManifest(
        name="dedup_minhash",
        version="1",
        kind="deduplicator",
        scope="dataset",
        description="Keep the first of the rows whose texts are nearly the same, within each split.",
        params_schema=declare_params(column=COLUMN, **minhash.PARAMS),
        resources={"cpu_class": "medium", "memory_class": "medium"},
    )

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        duplicates = DuplicateIndex.read(ctx, params.get("column"))
        first_indices = duplicates.find_first_indices()
        all_rows = np.arange(len(first_indices))
        splits = duplicates.encode_splits().to_numpy()
        with minhash.MinhashIndex.from_input(ctx, params, first_indices == all_rows) as index:
            matches = _find_matches(index, all_rows, splits)
        survivors, similarity = all_rows.copy(), np.ones(len(first_indices))
        later = matches["later"].to_numpy()
        survivors[later], similarity[later] = matches["earlier"], matches["similarity"]
        survivors, similarity = survivors[first_indices], similarity[first_indices]
        dropped = np.flatnonzero(survivors != all_rows)
        event = ctx.drop(
            duplicates.rows[dropped],
            "near_duplicate_minhash",
            "An earlier row is nearly the same.",
            statistic_name="jaccard",
            statistic_value=similarity[dropped],
            threshold=params["threshold"],
            comparator=">=",
            related=duplicates.rows[survivors[dropped]],
        )
        return OperatorResult(None, [event], report=duplicates.build_report())


def _find_matches(
    index: minhash.MinhashIndex, all_rows: np.ndarray, splits: np.ndarray
) -> pl.DataFrame:
    """Pair each row to drop with its survivor.

    Comparing all pairs in a bucket would take quadratic time. Each round compares a row with a few
    others, and the next round runs on the remaining rows only.
    """
    pairs = matches = pl.DataFrame(schema=minhash.PAIR_SCHEMA)
    for round_index in range(_MAX_ROUNDS):
        remaining = np.delete(all_rows, matches["later"].to_numpy())
        new_pairs = index.find_similar_pairs(
            remaining, partial(_pair_neighbours, window=2 if round_index else 0), splits
        )
        if round_index and new_pairs.is_empty():
            break
        pairs = pl.concat([pairs, new_pairs])
        matches = _select_survivor_pairs(pairs)
    return matches


def _pair_neighbours(
    rows: np.ndarray, starts: np.ndarray, window: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair each row with the first row of its bucket, and with the `window` rows before it."""
    bucket_offsets = np.arange(len(rows)) - starts
    yield rows[starts[bucket_offsets > 0]], rows[bucket_offsets > 0]
    for step in range(1, window + 1):
        indices = np.flatnonzero(bucket_offsets > step)
        yield rows[indices - step], rows[indices]


def _select_survivor_pairs(pairs: pl.DataFrame) -> pl.DataFrame:
    """For each `later` row, select the first pair whose `earlier` row is not itself dropped."""
    pairs, earlier = pairs.sort("later", "earlier"), pl.col("earlier")
    known_dropped = pairs.filter(~earlier.is_in(pairs["later"].implode()))["later"].implode()
    pairs = pairs.filter(~earlier.is_in(known_dropped))
    dropped: set[int] = set()
    # Only longer chains remain. Each decision depends on the previous one, so iterate in order.
    undecided = pairs.filter(~pl.col("later").is_in(known_dropped))
    for earlier_row, later_row, _ in undecided.iter_rows():
        if earlier_row not in dropped:
            dropped.add(later_row)
    pairs = pairs.filter(~earlier.is_in(pl.Series(list(dropped), dtype=pl.Int64).implode()))
    return pairs.unique("later", keep="first", maintain_order=True)
