"""Finds the logs of a step's successful units, whether executed in this run or cached."""

from dataclasses import dataclass

import polars as pl

from artisan_dagster.core.records import Persistence, StepRecord
from artisan_dagster.core.redaction import redact_text
from artisan_dagster.store.frames import match_values
from artisan_dagster.store.run_view import RunView

_WARNING_PATTERN = r"(\w*Warning: |\bWARN(ING)?\b|\bwarning: ).*"


@dataclass
class UnitLog:
    """The output that a step printed while it produced `name` from the files in `source`."""

    step: str
    name: str
    source: str
    warnings: list[str]
    log: str


def find_unit_logs(
    view: RunView,
    step: StepRecord,
    limit: int | None,
    *,
    ids: pl.Series | None = None,
    warnings_only: bool = True,
) -> tuple[list[UnitLog], int]:
    """Return the first `limit` logs of a step's units, and the total number of logs.

    `ids` selects the units that produced one of those artifacts. `warnings_only` selects those that
    printed a warning.
    """
    records = [record for record in view.get_inner_steps(step) or [step] if record.recipe]
    if not records:
        return [], 0
    has_log = pl.col("log").str.contains(_WARNING_PATTERN) if warnings_only else pl.col("log") != ""
    predicate = pl.col("recipe").is_in([record.recipe for record in records]) & has_log
    columns = ("unit_key", "outputs", "finished_at", "log")
    units = view.catalog.read("executions", lambda rows: rows.filter(predicate).select(columns))
    if units.is_empty():
        return [], 0
    units = units.sort("finished_at").unique("unit_key", keep="last")
    # Other runs share the cache key spec, so count a unit only if its outputs are in this run.
    run_output_ids = view.get_artifact_ids(
        s for r in records for s in r.outputs.values() if s.fate != Persistence.DISCARDED
    )
    unit_outputs = units.select("unit_key", artifact_id="outputs").explode("artifact_id")
    unit_outputs = run_output_ids.to_frame().join(
        unit_outputs, on="artifact_id", maintain_order="left"
    )
    if ids is not None:
        unit_outputs = unit_outputs.filter(match_values("artifact_id", ids))
    matches = unit_outputs.unique("unit_key", keep="first", maintain_order=True)
    count = matches.height
    matches = matches.head(limit or count).join(units, on="unit_key", maintain_order="left")
    descriptions = view.store.with_held().describe_artifacts(
        matches["artifact_id"].unique(), "name", "extension"
    )
    names = {artifact_id: name + extension for artifact_id, name, extension in descriptions.rows()}
    sources = view.find_source_paths(matches["artifact_id"])
    # Earlier releases stored logs unredacted.
    matches = matches.with_columns(log=pl.Series(map(redact_text, matches["log"]), dtype=pl.String))
    rows = matches.select(
        "artifact_id", pl.col("log").str.extract_all(_WARNING_PATTERN).alias("w"), "log"
    )
    return [
        UnitLog(
            step.step_key,
            names.get(artifact_id, artifact_id),
            ", ".join(sources.get(artifact_id, ())),
            warnings,
            log,
        )
        for artifact_id, warnings, log in rows.rows()
    ], count
