"""Reads the `steps` and `runs` tables."""

from collections.abc import Iterable, Mapping

import polars as pl

from artisan_dagster.core.errors import InputError, format_choices, format_names
from artisan_dagster.core.records import Status, StepRecord, Stream
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import decode_step_records, match_values, to_id_series

TOP_LEVEL = pl.col("parent_id").is_null()

DELETED = "deleted"
"""The status in `runs` of a run that `delete_runs` removed."""


class History:
    """Queries step records, and caches them by id for its lifetime: they are immutable."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._cache: dict[str, StepRecord] = {}

    def cache_records(self, records: Iterable[StepRecord]) -> None:
        self._cache.update((record.step_id, record) for record in records)

    def read_columns(self, where: pl.Expr, *columns: str) -> pl.DataFrame:
        """Return `columns` and `finished_at` of the steps that match `where`, oldest first."""
        selected_columns = list(dict.fromkeys([*columns, "finished_at"]))
        matches = self._catalog.read(
            "steps", lambda rows: rows.filter(where).select(selected_columns)
        )
        return matches.sort("finished_at")

    def select_steps(self, where: pl.Expr, *, newest: int | None = None) -> list[StepRecord]:
        """Return the steps that match `where`, or only the last `newest`, oldest first."""

        def query(rows: pl.LazyFrame) -> pl.LazyFrame:
            return (
                rows.filter(where).top_k(newest, by="finished_at") if newest else rows.filter(where)
            )

        matches = self._catalog.read("steps", query).sort("finished_at")
        records = decode_step_records(matches.tail(newest) if newest else matches)
        self.cache_records(records)
        return records

    def find_latest_step(self, where: pl.Expr) -> StepRecord | None:
        return next(iter(self.select_steps(where, newest=1)), None)

    def get_steps_by_id(self, step_ids: Iterable[str]) -> dict[str, StepRecord]:
        """Return the steps `step_ids`, by id. Unknown ids are omitted."""
        requested_ids = [step_id for step_id in step_ids if step_id]
        if uncached_ids := [step_id for step_id in requested_ids if step_id not in self._cache]:
            self.select_steps(pl.col("step_id").is_in(uncached_ids))
        return {
            step_id: self._cache[step_id] for step_id in requested_ids if step_id in self._cache
        }

    def find_upstream_steps(self, streams: Iterable[Stream]) -> Mapping[str, StepRecord]:
        """Return the steps that `streams` come from, through wired inputs at any depth."""
        upstream_steps: dict[str, StepRecord] = {}
        frontier = {stream.step_id for stream in streams}
        while frontier:
            records = self.get_steps_by_id(frontier)
            upstream_steps |= records
            frontier = {
                up.step_id for record in records.values() for up in record.wired
            } - upstream_steps.keys()
        return upstream_steps

    def list_runs(self, *, include_deleted: bool = False) -> pl.DataFrame:
        """Return a row for each run, newest first.

        `status` is `unfinished` until the run is finalized. Dagster records a run's final status
        itself, so a Dagster run's `status` is derived from the steps stored so far.
        """
        steps = self.read_columns(
            TOP_LEVEL, "run_id", "pipeline", "partition", "status", "started_at", "orchestrator"
        )
        status = pl.col("status")
        derived_status = (
            pl.when((status == Status.CANCELLED.value).any())
            .then(pl.lit(Status.CANCELLED.value))
            .when(status.is_in([Status.FAILED.value, Status.PARTIAL.value]).any())
            .then(pl.lit(Status.FAILED.value))
            .otherwise(pl.lit(Status.SUCCEEDED.value))
        )
        runs = steps.group_by(pipeline_run_id="run_id").agg(
            pl.col("pipeline", "partition").first(),
            step_count=pl.len(),
            last_status=pl.col("status").last(),
            started_at=pl.col("started_at").min(),
            ended_at=pl.col("finished_at").max(),
            otherwise=pl.when((pl.col("orchestrator") == "dagster").all())
            .then(derived_status)
            .otherwise(pl.lit("unfinished")),
        )
        ended = (
            self._catalog.read("runs", lambda rows: rows)
            .sort("finished_at")
            .unique("run_id", keep="last")
        )
        ended = ended.select(pipeline_run_id="run_id", status="status", finalized_at="finished_at")
        runs = runs.join(ended, on="pipeline_run_id", how="left")
        current = pl.when(pl.col("finalized_at") >= pl.col("ended_at")).then("status")
        runs = runs.with_columns(status=current.fill_null(pl.col("otherwise"))).drop(
            "finalized_at", "otherwise"
        )
        if not include_deleted:
            runs = runs.filter(pl.col("status") != DELETED)
        return runs.sort("started_at", descending=True)

    def get_deleted_run_ids(self) -> set[str]:
        """Return the deleted runs. One that has recorded a step since then is no longer deleted."""
        return set(self.list_runs(include_deleted=True).filter(status=DELETED)["pipeline_run_id"])

    def exclude_deleted(self) -> pl.Expr:
        """Return a condition that is true for the steps of undeleted runs."""
        return ~match_values("run_id", to_id_series(self.get_deleted_run_ids()))

    def find_step(
        self, step: int | str, pipeline: str | None = None, run_id: str | None = None
    ) -> StepRecord:
        """Return a step of the latest run by number or name. It must match in only one pipeline."""
        columns = (
            "step_id",
            "run_id",
            "pipeline",
            "orchestrator",
            "step_number",
            "step_name",
            "step_key",
        )
        steps = self.read_columns(
            TOP_LEVEL if run_id else TOP_LEVEL & self.exclude_deleted(), *columns, "started_at"
        )
        for column, value in (("pipeline", pipeline), ("run_id", run_id)):
            if value is not None:
                if value not in steps[column]:
                    raise InputError(
                        f"The store has no {column} {value!r}. {format_choices(value, steps[column])}"
                    )
                steps = steps.filter(pl.col(column) == value)
        steps = steps.with_columns(run_start=pl.col("started_at").min().over("run_id"))
        # A Dagster run may contain only some of the steps, so its earlier runs are searched too.
        is_dagster = (
            pl.col("orchestrator").sort_by("run_start").last().over("pipeline") == "dagster"
        )
        is_latest = pl.col("run_start") == pl.col("run_start").max().over("pipeline")
        steps = steps.filter(is_latest | is_dagster)
        if isinstance(step, int):
            matches, valid = (
                steps.filter(pl.col("step_number") == step),
                steps["step_number"].sort(),
            )
        else:
            matches = steps.filter((pl.col("step_name") == step) | (pl.col("step_key") == step))
            valid = steps["step_name"]
        if matches.is_empty():
            raise InputError(f"The latest run has no step {step!r}. {format_choices(step, valid)}")
        if len(pipelines := matches["pipeline"].unique(maintain_order=True)) > 1:
            raise InputError(
                f"Several pipelines have a step {step!r}: {format_names(pipelines)}. Name one."
            )
        step_id = matches["step_id"][-1]
        return self.get_steps_by_id([step_id])[step_id]
