"""Decides which artifacts' content `gc` and `delete_runs` must keep."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

import polars as pl

from artisan_dagster.core.records import Status, StepRecord
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.history import TOP_LEVEL
from artisan_dagster.store.job_directories import UNFINISHED_DAYS
from artisan_dagster.store.recomputability import Reason, find_irreplaceable, read_config_references
from artisan_dagster.store.step_artifacts import (
    StepArtifacts,
    concat_ids,
    list_streams,
    subtract_ids,
)
from artisan_dagster.store.store import Store

_RUN_GROUP = ["pipeline", "partition"]
_HAS_OUTPUTS = pl.col("status").is_in([Status.SUCCEEDED.value, Status.PARTIAL.value])


def find_kept_steps(store: Store, live: Iterable[str] = (), run_count: int = 1) -> list[StepRecord]:
    """Return the steps of live runs, and of the latest `run_count` of each pipeline and partition.

    A failed, interrupted or partial run must not cause the eviction of results that it never
    replaced. So each step's newest outputs since the last successful run are kept too.
    """
    columns = ("step_id", "run_id", "step_key", "status", "started_at", *_RUN_GROUP)
    ended = store.catalog.read("runs", lambda rows: rows.select("run_id", "status", "finished_at"))
    succeeded = (
        ended.sort("finished_at")
        .unique("run_id", keep="last")
        .filter(status=Status.SUCCEEDED.value)
    )
    steps = store.history.read_columns(TOP_LEVEL & store.history.exclude_deleted(), *columns)
    # A run is as recent as its last step, so one that was resumed is the latest again.
    steps = steps.with_columns(active=pl.col("started_at").max().over("run_id"))
    active = pl.col("active")
    last_success = active.filter(match_values("run_id", succeeded["run_id"])).max().over(_RUN_GROUP)
    latest = (active.rank("dense", descending=True).over(_RUN_GROUP) <= run_count) | pl.col(
        "run_id"
    ).is_in(list(live))
    since_success = steps.filter((active >= last_success).fill_null(True) & _HAS_OUTPUTS)
    newest = since_success.unique([*_RUN_GROUP, "step_key"], keep="last")
    ids = pl.concat([steps.filter(latest)["step_id"], newest["step_id"]])
    return store.history.select_steps(
        match_values("step_id", ids)
        | match_values("parent_id", ids)
        | pl.col("run_id").is_in(list(live))
    )


class Retention:
    """What a store must keep once `deleted_run_ids` are deleted.

    `live` are the keys of the live leases. `needed_steps` are the
    steps of undeleted runs, and the steps of deleted runs that their inputs come from.
    """

    def __init__(self, store: Store, live: set[str], deleted_run_ids: set[str]) -> None:
        self._store, self._live, self._deleted_run_ids = store, live, deleted_run_ids - live
        self.index = StepArtifacts(store)
        self._configs = read_config_references(store.with_held())
        self._undeleted_steps = [
            step for step in self.index.steps.values() if step.run_id not in self._deleted_run_ids
        ]
        self.needed_steps = self.index.add_upstream_steps(self._undeleted_steps)

    def add_references(self, ids: pl.Series) -> pl.Series:
        """Return `ids` and the artifacts that the configs among them refer to, at any depth."""
        added = ids
        while len(added):
            referenced = self._configs.filter(match_values("artifact_id", added))["reference_id"]
            added = subtract_ids(referenced, ids)
            ids = concat_ids([ids, added])
        return ids

    def get_live_ids(self) -> pl.Series:
        """Return the inputs of running steps, and the cached outputs that they may hit."""
        live = to_id_series(self._live)
        inputs = self.index.members.filter(match_values("stream_id", live))["artifact_id"]
        return concat_ids([inputs, self._get_outputs(match_values("recipe", live))])

    def _get_outputs(self, condition: pl.Expr) -> pl.Series:
        return self.index.executions.filter(condition)["outputs"].explode().drop_nulls()

    def get_working_set(self, steps: Sequence[StepRecord]) -> pl.Series:
        """Return what `steps` and running steps use, and what a rerun of a stopped step will hit."""
        streams = (stream for step in steps for stream in list_streams(step))
        stopped = {s.recipe for s in steps if s.status in (Status.CANCELLED, Status.FAILED)}
        stopped |= self._find_killed_spec_digests()
        deleted_steps = to_id_series(
            step.step_id
            for step in self.index.steps.values()
            if step.run_id in self._deleted_run_ids
        )
        unfinished = self._get_outputs(
            match_values("recipe", to_id_series(stopped)) & ~match_values("step_id", deleted_steps)
        )
        return self.add_references(
            concat_ids([self.index.get_members(streams), self.get_live_ids(), unfinished])
        )

    def _find_killed_spec_digests(self) -> set[str]:
        """Return the spec digests whose last step was killed in the past `UNFINISHED_DAYS`."""
        cutoff = datetime.now(UTC) - timedelta(days=UNFINISHED_DAYS)
        recorded_at = {step.recipe: step.finished_at for step in self.index.steps.values()}
        unrecorded = self.index.executions.filter(
            ~match_values("step_id", to_id_series(self.index.steps))
        )
        return {
            spec_digest
            for spec_digest, killed_at in unrecorded.group_by("recipe")
            .agg(pl.max("finished_at"))
            .rows()
            if killed_at > max(cutoff, recorded_at.get(spec_digest, cutoff))
        }

    def find_irreplaceable(self, steps: Sequence[StepRecord]) -> dict[Reason, pl.Series]:
        """Return what `steps` used and cannot be recomputed, by reason."""
        return find_irreplaceable(self._store, self.index, steps, self._configs)

    def find_unrecorded(self, ids: pl.Series) -> pl.Series:
        """Return those of `ids` that no step lists. Nothing shows that they can be recomputed."""
        return subtract_ids(ids, self.index.get_used_ids(list(self.index.steps.values())))

    def find_retained(self, stored_ids: pl.Series) -> dict[Reason, pl.Series]:
        """Return, by reason, the artifacts that only `delete_runs` may remove."""
        ids_by_reason = self.find_irreplaceable(self.needed_steps)
        ids_by_reason[Reason.UNRECORDED] = self.find_unrecorded(stored_ids)
        return {reason: self.add_references(ids) for reason, ids in ids_by_reason.items()}

    def find_dependent_runs(self, ids: pl.Series) -> list[str]:
        """Return the undeleted runs that used any of `ids`, or whose inputs come from such a step."""
        step_ids = self.index.find_steps(ids)
        steps_by_run: dict[str, list[StepRecord]] = {}
        for step in self._undeleted_steps:
            steps_by_run.setdefault(step.run_id, []).append(step)
        return [
            run_id
            for run_id, steps in steps_by_run.items()
            if any(step.step_id in step_ids for step in self.index.add_upstream_steps(steps))
        ]
