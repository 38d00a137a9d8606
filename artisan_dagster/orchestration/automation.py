"""Sensors and schedules that launch a pipeline's job."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dagster as dg

from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import Status
from artisan_dagster.execution.directory_traversal import expand_glob
from artisan_dagster.execution.input_files import expand_paths
from artisan_dagster.orchestration import names
from artisan_dagster.orchestration.assets import Partitions, get_pipeline_name
from artisan_dagster.orchestration.launch import get_input_paths
from artisan_dagster.orchestration.recording import (
    PARTITION,
    LaunchPlan,
    record_pipeline,
    substitute_partition,
)
from artisan_dagster.store.layout import Layout, StrPath, resolve_local_path
from artisan_dagster.store.store import Store


def _resolve_target(job: Any) -> tuple[str, dict[str, Any]]:
    """Return the name of `job`, and the keyword argument that targets it in a sensor or schedule."""
    if isinstance(getattr(job, "name", None), str) and not isinstance(job, type):
        return job.name, {"job": job}
    name = names.to_identifier(job if isinstance(job, str) else get_pipeline_name(job))
    return name, {"job_name": name}


def _hash_file_stats(patterns: Sequence[str]) -> str:
    """Hash the paths, sizes and timestamps of the matching files, excluding those in a store."""
    paths = expand_paths(patterns)
    marker = f"/{Layout(resolve_local_path('.')).lock.name}"
    stores = tuple(f"{path.removesuffix(marker)}/" for path in paths if path.endswith(marker))
    lines = []
    for path in paths:
        if not path.startswith(stores):
            stat = os.stat(path)
            lines.append(f"{path}\0{stat.st_size}\0{stat.st_mtime_ns}\0{stat.st_ctime_ns}")
    return identity.content_hash(os.fsencode("\0".join(lines)))[:16]


def _find_partition_keys(patterns: Sequence[str]) -> list[str]:
    """Return the values of `{partition}` for which a matching path exists."""
    keys: set[str] = set()
    for pattern in patterns:
        prefix, placeholder, rest = os.path.expanduser(pattern).partition(PARTITION)
        if placeholder:
            ending = rest.partition("/")[0]
            before, after = (
                re.escape(text).replace(r"\*", ".*?").replace(r"\?", ".")
                for text in (os.path.basename(prefix), ending)
            )
            for path in expand_glob(f"{prefix}*{ending}"):
                match = re.fullmatch(f"{before}(.+?){after}", os.path.basename(path), re.DOTALL)
                keys.update(match.groups() if match else ())
    return sorted(keys)


def _get_ingested_paths(job: Any) -> list[str]:
    if not (callable(job) and "job_name" in _resolve_target(job)[1]):
        return []
    steps = record_pipeline(job, LaunchPlan(), PARTITION).plan.steps
    roles = (paths for step in steps for paths in get_input_paths(step).values())
    return list(dict.fromkeys(path for paths in roles for path in paths))


def build_file_sensor(
    job: Any,
    paths: StrPath | Sequence[StrPath] | None = None,
    *,
    name: str | None = None,
    settle_seconds: float = 10,
    partitions_def: Partitions | None = None,
    run_config: Mapping[str, Any] | None = None,
    run_tags: Mapping[str, str] | None = None,
    **options: Any,
) -> dg.SensorDefinition:
    """Launch a job once each time files are added, changed or removed and are then stable.

    `job` is a pipeline function, a job or a job name. `paths` are files, directories and globs, by
    default those that the function reads. Files are stable when they are unchanged between two
    ticks at least `settle_seconds` apart. `options` are passed to `dagster.sensor`.

    With `partitions_def`, each value of `{partition}` in `paths` is watched separately and launches
    that partition. A dynamic partition is added when its files first appear.

    Example:
        build_file_sensor(screen, "inbox/*.csv", default_status=dg.DefaultSensorStatus.RUNNING)
    """
    job_name, target = _resolve_target(job)
    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths
    patterns = (
        _get_ingested_paths(job) if path_list is None else [os.fspath(path) for path in path_list]
    )
    if not patterns:
        raise InputError(f"The sensor of {job_name!r} has nothing to watch. Pass paths.")
    if any(PARTITION in pattern for pattern in patterns) != (partitions_def is not None):
        raise InputError(
            f"A sensor needs both partitions_def and {PARTITION} in a path, or neither."
        )
    dynamic = partitions_def if isinstance(partitions_def, dg.DynamicPartitionsDefinition) else None
    options.setdefault("description", f"Launches {job_name} when its files change.")

    @dg.sensor(name=name or f"{job_name}_files", **target, **options)
    def evaluate_sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        # Per partition: [last observed hash, time first observed, last launched hash], or only the
        # hash if the files are unchanged since the last launch.
        cursor: dict[str, Any] = json.loads(context.cursor or "{}")
        keys, now, requests = [""], time.time(), []
        skip_reason = "The files are unchanged since the last launch."
        if partitions_def is not None:
            known = set(
                partitions_def.get_partition_keys(dynamic_partitions_store=context.instance)
            )
            keys = [key for key in _find_partition_keys(patterns) if dynamic or key in known]
            skip_reason = skip_reason if keys else "No partition has files."
        for key in keys:
            entry = cursor.get(key, (None, now, None))
            observed, since, launched = (entry, now, entry) if isinstance(entry, str) else entry
            try:
                state = _hash_file_stats(
                    [substitute_partition(pattern, key) for pattern in patterns]
                )
            except (InputError, FileNotFoundError) as error:
                cursor[key], skip_reason = [None, now, launched], str(error)
                continue
            since = since if state == observed else now
            if state == observed != launched and now - since >= settle_seconds:
                # `run_key` includes the time because the files may return to an earlier state.
                run_key, launched = f"{key} {state} {since:.3f}".strip(), state
                requests.append(
                    dg.RunRequest(run_key, run_config, run_tags, partition_key=key or None)
                )
            elif state != launched:
                skip_reason = (
                    f"The files have changed. Waiting for {settle_seconds=} with no change."
                )
            cursor[key] = state if state == launched else [state, since, launched]
        added = [request.partition_key or "" for request in requests]
        return dg.SensorResult(
            run_requests=requests,
            skip_reason=None if requests else skip_reason,
            cursor=json.dumps({key: cursor[key] for key in keys}, separators=(",", ":")),
            dynamic_partitions_requests=[dynamic.build_add_request(added)]
            if dynamic and added
            else [],
        )

    return evaluate_sensor


def build_step_sensor(
    job: Any,
    source_delta_root: StrPath,
    source_step: int | str,
    *,
    source_pipeline: str | None = None,
    name: str | None = None,
    run_config: Mapping[str, Any] | None = None,
    run_tags: Mapping[str, str] | None = None,
    **options: Any,
) -> dg.SensorDefinition:
    """Launch a job when a step in another store has new outputs, from Dagster or from a script.

    `source_step` is as in `IngestPipelineStep`. A rerun with equal outputs launches nothing.

    Example:
        build_step_sensor(follow_up, "screens/delta", "keep")
    """
    job_name, target = _resolve_target(job)
    options.setdefault("description", f"Launches {job_name} when step {source_step} changes.")

    @dg.sensor(
        name=name or names.to_identifier(f"{job_name}_after_{source_step}"), **target, **options
    )
    def evaluate_sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        if not Layout(resolve_local_path(source_delta_root)).marker.exists():
            return dg.SkipReason(f"There is no store at {source_delta_root} yet.")
        try:
            step = Store(source_delta_root).history.find_step(source_step, source_pipeline)
        except InputError as error:
            return dg.SkipReason(str(error))
        if step.status in (Status.FAILED, Status.CANCELLED):
            return dg.SkipReason(f"Step {step.step_name!r} has no outputs: it {step.status.value}.")
        streams = sorted((role, stream.stream_id) for role, stream in step.outputs.items())
        if (state := identity.compute_digest("outputs", streams)) == context.cursor:
            return dg.SkipReason(f"The outputs of step {step.step_name!r} have not changed.")
        return dg.SensorResult([dg.RunRequest(step.step_id, run_config, run_tags)], cursor=state)

    return evaluate_sensor


def build_schedule(
    job: Any,
    cron_schedule: str | Sequence[str],
    *,
    name: str | None = None,
    partitions_def: Partitions | None = None,
    run_config: Mapping[str, Any] | None = None,
    run_tags: Mapping[str, str] | None = None,
    **options: Any,
) -> dg.ScheduleDefinition:
    """Launch a job on a cron schedule. `options` are those of `dagster.schedule`.

    With `partitions_def`, a tick launches the last complete time window, or else every partition.

    Example:
        build_schedule(screen, "0 6 * * *", execution_timezone="Europe/Berlin")
    """
    job_name, target = _resolve_target(job)
    options.setdefault("description", f"Launches {job_name}.")

    @dg.schedule(cron_schedule, name=name or f"{job_name}_schedule", **target, **options)
    def evaluate_schedule(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        keys: Sequence[str | None] = [None]
        if isinstance(partitions_def, dg.TimeWindowPartitionsDefinition):
            keys = partitions_def.get_partition_keys(context.scheduled_execution_time)[-1:]
        elif partitions_def is not None:
            keys = partitions_def.get_partition_keys(dynamic_partitions_store=context.instance)
        for key in keys:
            yield dg.RunRequest(key, run_config, run_tags, partition_key=key)

    return evaluate_schedule
