"""`split`: assigns rows to splits, by stratum and by group."""

import math
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.core.errors import format_choices
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.characters import compute_offsets
from artisan_dagster.rows.operators.native.labels import read_rows_with_draws
from artisan_dagster.rows.operators.native.params import (
    SEED,
    ColumnOperator,
    declare_column,
    declare_enum,
    declare_name_list,
    declare_param,
    declare_params,
    raise_invalid_param,
)
from artisan_dagster.rows.table.columns import (
    IDENTITY,
    ORIGIN,
    ROW_KEY,
    SPLIT,
)

MAX_STRATA = 100_000


class Split(ColumnOperator):
    manifest = OperatorManifest(
        name="split",
        version="1",
        kind="selector",
        scope="dataset",
        description="Assign rows to splits at random. Copies, and the rows of a group, stay together.",
        params_schema=declare_params(
            split_names=declare_name_list(
                "Splits", "The names of the splits.", default=["train", "test"], minItems=1
            ),
            split_fractions=declare_param(
                "array",
                "Fractions",
                "Each split's share of the rows. They add up to 1.",
                items={"type": "number", "minimum": 0, "maximum": 1},
                default=[0.9, 0.1],
            ),
            held_out=declare_name_list(
                "Held out",
                "The splits that get no generated rows. By default, all but the first.",
                advanced=True,
            ),
            stratify_by=declare_column(
                "Stratify by", "A column whose values get the same shares in every split."
            ),
            group_column=declare_column(
                "Group column", "Rows with one value in this column go to one split."
            ),
            mode=declare_enum(
                "Mode",
                "Assign every row, or only the rows that have no split yet.",
                ["assign_new", "keep_existing"],
                default="assign_new",
            ),
            seed=SEED,
        ),
    )
    column_params = ("stratify_by", "group_column")

    def check_params(self, params: Params) -> None:
        splits, fractions = params["split_names"], params["split_fractions"]
        if len(fractions) != len(splits):
            raise_invalid_param(
                "split_fractions", f"There are {len(fractions)} fractions for {len(splits)} splits."
            )
        if not math.isclose(sum(fractions), 1, abs_tol=0.011):
            raise_invalid_param(
                "split_fractions", f"The fractions add up to {sum(fractions):g}; expected 1."
            )
        for name in params.get("held_out", ()):
            if name not in splits:
                raise_invalid_param(
                    "held_out", f"There is no split {name!r}. {format_choices(name, splits)}"
                )
        if {*_get_nonzero_fractions(params)} <= {*_get_held_out_splits(params)}:
            raise_invalid_param(
                "held_out", "At least one split with a fraction above 0 must not be held out."
            )

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        rows = read_rows_with_draws(
            ctx,
            params["seed"],
            stratum=params.get("stratify_by"),
            group=params.get("group_column"),
            origin=ORIGIN,
            existing_split=SPLIT if params["mode"] == "keep_existing" else None,
        )
        # Sort by identity, so that the result is independent of the input order.
        rows = rows.sort(IDENTITY).with_columns(pl.col("stratum").rank("dense").fill_null(0))
        if (stratum_count := rows["stratum"].n_unique()) > MAX_STRATA:
            raise_invalid_param(
                "stratify_by",
                f"The column has {stratum_count:,} values, and the limit is {MAX_STRATA:,}.",
            )
        rows = rows.with_columns(group=_compute_group_ids(rows[ROW_KEY], rows["group"]))
        groups = _aggregate_groups(rows)
        unassigned = groups.filter(pl.col("existing_split").is_null()).sort(
            "stratum", "draw", "group"
        )
        splits = pl.concat(
            [
                unassigned.select("group", split=_assign_splits(unassigned, params, ctx)),
                groups.select("group", split="existing_split").drop_nulls(),
            ]
        )
        rows = rows.join(splits, on="group").with_columns(
            split=pl.coalesce("existing_split", "split")
        )
        new = rows.filter(pl.col("existing_split").is_null())
        event = ctx.assign_split(
            new, new["split"], "split_assigned", "The row's group was drawn for this split."
        )
        sizes = dict.fromkeys(params["split_names"], 0) | dict(
            rows["split"].value_counts().sort("split").rows()
        )
        return OperatorResult(None, [event], report={"rows": sizes, "groups": groups.height})


def _get_nonzero_fractions(params: Params) -> dict[str, float]:
    pairs = zip(params["split_names"], params["split_fractions"], strict=True)
    return {name: fraction for name, fraction in pairs if fraction}


def _get_held_out_splits(params: Params) -> list[str]:
    return list(params.get("held_out", [*_get_nonzero_fractions(params)][1:]))


def _compute_group_ids(keys: pl.Series, groups: pl.Series) -> pl.Series:
    """Return the index of the first row of each row's group. An ungrouped row joins its duplicates.

    Groups that share a duplicate are not merged: that would join every user who wrote "thanks".
    """
    index = pl.col("index")
    rows = pl.DataFrame({"key": keys.rle_id(), "group": groups}).with_row_index("index")
    grouped = rows.with_columns(
        first=pl.when(pl.col("group").is_not_null()).then(index.min().over("group"))
    )
    first = pl.coalesce("first", pl.col("first").min().over("key"), index.min().over("key"))
    return grouped.select(first).to_series()


def _aggregate_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each group's `size`, `draw`, most frequent `stratum`, and any `existing_split`."""
    top_strata = (
        rows.group_by("group", "stratum")
        .len()
        .sort("len", "stratum", descending=[True, False])
        .unique("group", keep="first")
    )
    groups = rows.group_by("group").agg(
        pl.col("draw").first(),
        pl.col("existing_split").min(),
        size=pl.len(),
        generated=(pl.col("origin") == "generated").any(),
    )
    return groups.join(top_strata.drop("len"), on="group")


def _assign_splits(groups: pl.DataFrame, params: Params, ctx: RunContext) -> pl.Series:
    """Fill each split from `groups`, sorted by stratum and draw. The last split gets the remainder."""
    fractions, held_out = _get_nonzero_fractions(params), _get_held_out_splits(params)
    order = sorted(fractions, key=lambda name: name in held_out)[::-1]
    sizes, strata, generated = (
        groups[name].to_numpy() for name in ("size", "stratum", "generated")
    )
    split_indices = np.full(groups.height, len(order) - 1)
    for split_index, name in enumerate(order[:-1]):
        ctx.check_cancel()
        remaining = np.flatnonzero(split_indices == len(order) - 1)
        allowed = ~generated[remaining] if name in held_out else np.ones(len(remaining), bool)
        fraction = fractions[name] / sum(fractions[other] for other in order[split_index:])
        selected = _select_groups(sizes[remaining], strata[remaining], allowed, fraction)
        if not selected.any() and len(remaining) >= len(order) - split_index and allowed.any():
            # Select the smallest allowed group, so that the split is not empty.
            selected[np.where(allowed, sizes[remaining], np.inf).argmin()] = True
        split_indices[remaining[selected]] = split_index
    return pl.Series(order).gather(split_indices)


def _select_groups(
    sizes: np.ndarray, strata: np.ndarray, allowed: np.ndarray, fraction: float
) -> np.ndarray:
    """Select `allowed` groups from the start of each stratum, up to `fraction` of its rows.

    Each stratum's rounding error is carried into the next, so that the total matches `fraction`.
    """
    selected, deficit = np.zeros(len(sizes), bool), 0.0
    starts = np.flatnonzero(np.diff(strata.astype(np.int64), prepend=-1))
    for start, end in pairwise([*starts, len(sizes)]):
        candidates = start + np.flatnonzero(allowed[start:end])
        deficit += min(fraction * sizes[start:end].sum(), sizes[candidates].sum())
        # Skip a group if selecting it would increase the absolute error, and try smaller ones.
        while len(candidates := candidates[sizes[candidates] <= 2 * deficit + 1e-9]):
            offsets = compute_offsets(sizes[candidates])
            count = max(1, int(np.count_nonzero(offsets[:-1] + offsets[1:] <= 2 * deficit + 1e-9)))
            selected[candidates[:count]] = True
            deficit, candidates = deficit - offsets[count], candidates[count:]
    return selected
