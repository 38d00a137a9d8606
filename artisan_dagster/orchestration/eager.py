"""Runs each step of a script or notebook as a tagged Dagster run, so that the UI shows it."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dagster as dg

from artisan_dagster.core.errors import InputError
from artisan_dagster.execution.inputs import Streams
from artisan_dagster.execution.run import Progress, Run
from artisan_dagster.orchestration import names
from artisan_dagster.orchestration.execution import ProgressLog, run_and_publish_step
from artisan_dagster.orchestration.io_manager import ArtifactIOManager
from artisan_dagster.orchestration.output import get_output_roles
from artisan_dagster.orchestration.step_asset import build_step_asset
from artisan_dagster.planning.step import Step
from artisan_dagster.store.store import PendingCommit

# Dagster redirects the process's stdout and stderr during a step, so runs must not overlap.
_RUN_LOCK = threading.RLock()


def run_as_dagster_run(step: Step, streams: Streams, run: Run, instance: Any) -> PendingCommit:
    """Run and publish `step` as one run on `instance`. Exceptions from `run_step` propagate.

    A submitted step must not block other steps, so it runs first and is reported when it ends.
    """
    if not isinstance(instance, dg.DagsterInstance):
        raise InputError(
            f"instance must be a DagsterInstance, such as DagsterInstance.get(), not {instance!r}."
        )
    commits: list[PendingCommit] = []
    errors: list[BaseException] = []
    if threading.current_thread() is not threading.main_thread():
        commits.append(run_and_publish_step(step, streams, run))

    def run_asset_step(context: dg.OpExecutionContext, inputs: Mapping[str, Any]) -> PendingCommit:
        log = ProgressLog(context)

        def on_progress(progress: Progress) -> None:
            log(progress)
            if run.on_progress:
                run.on_progress(progress)

        try:
            if not commits:
                logged_run = replace(run, on_progress=on_progress)
                commits.append(run_and_publish_step(step, streams, logged_run))
        except BaseException as error:
            # Dagster converts SIGINT to `DagsterExecutionInterruptedError`.
            errors.append(error if isinstance(error, Exception) else KeyboardInterrupt())
            raise
        return commits[0]

    producers = run.store.history.get_steps_by_id(ref.step_id for ref in streams)
    upstream = {
        names.build_asset_keys(producer.pipeline, producer.step_key, producer.outputs)[ref.role]
        for ref in streams
        if (producer := producers.get(ref.step_id))
    }
    keys = names.build_asset_keys(run.pipeline, step.key, get_output_roles(step))
    name = names.to_identifier(f"{run.pipeline}__{step.key}")
    asset = build_step_asset(
        step,
        run_asset_step,
        pipeline=run.pipeline,
        op_name=name,
        keys=keys,
        io_manager_key=names.IO_MANAGER_KEY,
        options={},
        deps=sorted(upstream - set(keys.values())),
    )
    with _RUN_LOCK:
        result = dg.materialize(
            [asset],
            instance=instance,
            resources={names.IO_MANAGER_KEY: ArtifactIOManager(delta_root=run.store.root)},
            run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            tags={
                "artisan/pipeline": run.pipeline,
                "artisan/run": run.run_id,
                "artisan/step": step.key,
            },
            raise_on_error=False,
        )
    if errors:
        raise errors[0]
    if not commits:
        raise RuntimeError(f"Dagster's run {result.run_id} ended before step {step.name!r} began.")
    return commits[0]
