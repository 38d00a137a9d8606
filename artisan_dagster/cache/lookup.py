"""Looks up cached steps and units in the store."""

from dataclasses import dataclass

import polars as pl

from artisan_dagster.core.records import Failure, Persistence, Status, StepRecord, UnitResult
from artisan_dagster.planning.segment import Segment
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.store import Store

OUTPUT_SCHEMA = {"unit": pl.Int64, "port": pl.String, "artifact_id": pl.String}


@dataclass
class LookupResult:
    """The result of looking up a step's units."""

    outputs: pl.DataFrame
    """A row per cached output, with the columns of `OUTPUT_SCHEMA`."""
    misses: pl.DataFrame
    """The rows of the units that must run."""
    evicted: pl.Series
    """The indexes of the missed units that ran before, but whose outputs are no longer stored."""
    held_ids: pl.Series
    """The ids of the cached outputs that are in staging and must be promoted to the store."""
    has_external_files: bool = False
    """Some content is in external files, which can be deleted."""

    @classmethod
    def from_misses(cls, units: pl.DataFrame) -> LookupResult:
        return cls(
            pl.DataFrame(schema=OUTPUT_SCHEMA), units, units["unit"].clear(), to_id_series([])
        )


def look_up_units(
    store: Store, segment: Segment, spec_digest: str, units: pl.DataFrame
) -> LookupResult:
    """Return each unit's newest successful result, if its outputs are still readable."""
    executions = units.join(
        store.catalog.find_executions(spec_digest, units["unit_key"]), on="unit_key"
    )
    if executions.is_empty():
        return LookupResult.from_misses(units)
    outputs = (
        executions.select("unit", port="roles", artifact_id="outputs")
        .explode("port", "artifact_id")
        .drop_nulls()
    )

    def select_output_ids(*persistences: Persistence) -> pl.Series:
        ports = [
            port
            for port, persistence in segment.port_persistence.items()
            if persistence in persistences
        ]
        return outputs.filter(pl.col("port").is_in(ports))["artifact_id"]

    unstored, has_external_files = store.catalog.check_availability(
        select_output_ids(Persistence.STORED, Persistence.HELD)
    )
    absent = store.with_held().check_availability(unstored)[0] if store.has_held() else unstored
    evicted = outputs.filter(match_values("artifact_id", absent))["unit"].unique()
    outputs = outputs.filter(~match_values("unit", evicted))
    misses = units.filter(~match_values("unit", executions["unit"]) | match_values("unit", evicted))
    stored = select_output_ids(Persistence.STORED)
    return LookupResult(
        outputs,
        misses,
        evicted,
        stored.filter(stored.is_in(unstored.implode())),
        has_external_files,
    )


def find_earlier_failures(
    store: Store, record: StepRecord, misses: pl.DataFrame
) -> list[UnitResult]:
    """Return the newest failure that a partly failed step recorded for each of `misses`."""
    partial = (pl.col("recipe") == record.recipe) & (pl.col("status") == Status.PARTIAL.value)
    steps = store.history.read_columns(partial, "step_id")
    columns = ["unit_key", "item", "error", "traceback", "log", "artifact_ids"]
    failures = store.catalog.find_rows("failures", "step_id", steps["step_id"], *columns).join(
        steps, on="step_id"
    )
    newest = (
        failures.sort("finished_at").unique("unit_key", keep="last").join(misses, on="unit_key")
    )
    return [
        UnitResult(
            unit,
            key,
            record.recipe,
            record.step_id,
            [],
            [],
            [Failure(item, error, traceback, log, tuple(ids), record.step_id)],
        )
        for unit, key, item, error, traceback, log, ids in newest.select("unit", *columns).rows()
    ]


def find_cached_steps(store: Store, keys: list[str], spec_digest: str) -> list[StepRecord] | None:
    """Return the earlier record for each of the step `keys`, or None unless all are reusable.

    A later `gc`, or a later run with `skip_cache`, invalidates them.
    """
    skipped = (pl.col("recipe") == spec_digest) & pl.col("skip_cache")
    records = store.history.select_steps(
        pl.col("cache_key").is_in(keys) | skipped, newest=len(keys)
    )
    by_key = {record.cache_key: record for record in records}
    if by_key.keys() != set(keys) or records[0].started_at <= store.get_last_eviction_time():
        return None
    return [by_key[key] for key in keys]
