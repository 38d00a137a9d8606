"""A run's steps, artifacts, metrics and data as Polars frames.

Each function reads one run. `pipeline_run_id` is a run id, or a pipeline name for its latest run,
and defaults to the store's latest run. A step is specified by number or by name.
"""

from collections import Counter
from collections.abc import Iterable

import polars as pl

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import ArtifactTypes, load_artifact
from artisan_dagster.artifacts.table_reader import open_table, read_table
from artisan_dagster.core.errors import InputError, StoreError
from artisan_dagster.core.records import Status, StepRecord, Stream
from artisan_dagster.store.frames import flatten_metric
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.metric_frames import add_metric_columns
from artisan_dagster.store.run_view import RunView

STATUS_LABELS = {status: status.value for status in Status} | {Status.SUCCEEDED: "ok"}
_TABLE_EXTENSIONS = (".csv", ".tsv", ".tab")


def summarize_outputs(view: RunView, step: StepRecord) -> str:
    """Summarize the outputs of `step`, such as `3 data, 3 metric` or `2 passed`."""
    counts: Counter[str] = Counter()
    for stream in view.get_outputs(step).values():
        counts[stream.artifact_type if stream.made else "passed"] += stream.count
    return ", ".join(f"{n} {kind}" for kind, n in counts.items() if n or kind == "passed") or "-"


def inspect_pipeline(delta_root: StrPath, *, pipeline_run_id: str | None = None) -> pl.DataFrame:
    """Return one row per step: `step`, `operation` (its name), `status`, `summarize_outputs`, `duration`.

    The status is `ok`, `partial`, `failed`, `skipped` or `cancelled`.

    Example:
        inspect_pipeline("runs/delta")
    """
    view = RunView.open(delta_root, pipeline_run_id)
    rows = [
        (
            s.step_number,
            s.step_name,
            STATUS_LABELS[s.status],
            summarize_outputs(view, s),
            f"{get_duration_seconds(s):.1f}s",
        )
        for s in view.steps
    ]
    string_columns = dict.fromkeys(("operation", "status", "produced", "duration"), pl.String)
    return pl.DataFrame(rows, {"step": pl.Int64, **string_columns}, orient="row")


def get_duration_seconds(step: StepRecord) -> float:
    return (step.finished_at - step.started_at).total_seconds()


def inspect_step(
    delta_root: StrPath, step_number: int | str, *, pipeline_run_id: str | None = None
) -> pl.DataFrame:
    """Return one row per output artifact, sorted by name: `name`, `artifact_type`, `step`, `details`."""
    view = RunView.open(delta_root, pipeline_run_id, step_number)
    step = view.get_step(step_number)
    artifacts = map(
        load_artifact,
        view.catalog.iter_records(view.get_artifact_ids(view.get_outputs(step).values())),
    )
    rows = [
        (a.original_name, a.artifact_type, step.step_number, _describe_artifact(a))
        for a in artifacts
    ]
    schema = {"name": pl.String, "artifact_type": pl.String, "step": pl.Int64, "details": pl.String}
    return pl.DataFrame(rows, schema, orient="row").sort("name", maintain_order=True)


def _describe_artifact(artifact: Artifact) -> str:
    size = f"{artifact.size_bytes:,} bytes"
    if not artifact.is_hydrated:
        return f"{size}, evicted"
    if artifact.artifact_type in (ArtifactTypes.METRIC, ArtifactTypes.CONFIG):
        keys = [key for key, _ in flatten_metric(artifact.values)]  # type: ignore[attr-defined]
        return ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")
    if artifact.artifact_type == ArtifactTypes.DATA and artifact.filename.lower().endswith(
        _TABLE_EXTENSIONS
    ):
        try:
            with open_table(artifact) as table:
                return f"{sum(1 for _ in table)} rows, {len(table.header)} cols"
        except InputError as error:
            return f"{size}. {error}"
    return size


def build_metrics_table(view: RunView, step: int | str | None) -> pl.DataFrame:
    """Return one row per metric artifact of the run, or of `step`, with unrounded values."""
    streams = view.get_metric_streams(None if step is None else view.get_step(step))
    frames = [pl.DataFrame(schema={"artifact_id": pl.String, "step": pl.Int64})]
    for stream in streams:
        step_number = pl.lit(stream.step_number, pl.Int64)
        frames.append(
            view.catalog.read_stream(stream).to_frame("artifact_id").with_columns(step=step_number)
        )
    rows = pl.concat(frames).unique(maintain_order=True) if len(streams) > 1 else frames[-1]
    ids = rows["artifact_id"]
    descriptions = view.catalog.find_rows("artifacts", "artifact_id", ids, "name", "artifact_type")
    metrics = descriptions.filter(artifact_type=ArtifactTypes.METRIC)
    rows = rows.join(metrics, on="artifact_id", maintain_order="left").select(
        "artifact_id", pl.col("name").str.strip_suffix("_metrics"), "step"
    )
    return add_metric_columns(rows, view.catalog.read_metric_values(ids), ["artifact_id"])


def inspect_metrics(
    delta_root: StrPath,
    step_number: int | str | None = None,
    *,
    round_digits: int | None = 3,
    pipeline_run_id: str | None = None,
) -> pl.DataFrame:
    """Return one row per metric artifact: `name`, `step`, and a column for each dotted key.

    The suffix `_metrics` is removed from the name. `round_digits=None` disables rounding.

    Example:
        inspect_metrics("runs/delta", "score").sort("fit.r2")
    """
    view = RunView.open(delta_root, pipeline_run_id, step_number)
    table = build_metrics_table(view, step_number).drop("artifact_id")
    if round_digits is None:
        return table
    return table.with_columns(pl.selectors.float().round(round_digits))


def inspect_data(
    delta_root: StrPath,
    name: str | None = None,
    step_number: int | str | None = None,
    *,
    pipeline_run_id: str | None = None,
) -> pl.DataFrame:
    """Read data artifacts as one table, with `read_table`.

    `name` selects that artifact, from the last step with an artifact of that name. Otherwise all
    data artifacts of the step or run are concatenated, with their names in the column `_source`.
    """
    view = RunView.open(delta_root, pipeline_run_id, step_number)
    if name is None:
        streams: Iterable[Stream] = (
            view.created_streams
            if step_number is None
            else view.get_outputs(view.get_step(step_number)).values()
        )
        matches = view.get_artifact_ids(streams).to_frame().with_columns(stream=0)
    else:
        matches = view.find_artifacts(name, step_number)
    descriptions = view.catalog.describe_artifacts(matches["artifact_id"], "artifact_type")
    data = matches.filter(descriptions["artifact_type"] == ArtifactTypes.DATA)
    if data.is_empty():
        types = sorted(set(descriptions["artifact_type"]))
        raise InputError(
            f"No data artifact in the run {view.run_id} matches. The matching types are {types}."
        )
    ids = data.filter(stream=pl.col("stream").max())["artifact_id"]
    frames = []
    for artifact in map(load_artifact, view.catalog.iter_records(ids)):
        if not artifact.is_hydrated:
            raise StoreError(f"gc evicted {artifact.filename!r}. Run its pipeline again.")
        frames.append(frame := pl.DataFrame(read_table(artifact)))
        if name is None or len(ids) > 1:
            source = pl.Series("_source", [artifact.original_name] * frame.height, pl.String)
            frames[-1] = frame.rename({"_source": "_source_2"}, strict=False).with_columns(source)
    return pl.concat(frames, how="diagonal_relaxed")
