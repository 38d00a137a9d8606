"""`PipelineManager`: runs a pipeline eagerly, from a script or a notebook."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Self, overload

import polars as pl

from artisan_dagster.backends.slurm.config import SlurmConfig
from artisan_dagster.core.errors import ArtisanError, InputError
from artisan_dagster.core.records import Status
from artisan_dagster.execution.run import Run, generate_run_id
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.llm.endpoints import EndpointsArgument, read_endpoints
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.params import Patch
from artisan_dagster.operations.settings import Backend, CachePolicy, FailurePolicy, parse_enum
from artisan_dagster.pipeline.futures import StepFuture
from artisan_dagster.pipeline.progress import logger
from artisan_dagster.pipeline.resume import find_run
from artisan_dagster.pipeline.shutdown import exit_finalizers
from artisan_dagster.pipeline.signals import signal_handler
from artisan_dagster.pipeline.step_scheduler import StepScheduler
from artisan_dagster.pipeline.summary import PipelineConfig, summarize_run
from artisan_dagster.planning.composite import CompositeOutputs
from artisan_dagster.planning.step import OutputReference
from artisan_dagster.store.layout import Layout, StrPath, resolve_local_path
from artisan_dagster.store.store import Store


class PipelineManager:
    """Runs steps as they are called, and stores all of their outputs.

    Example:
        with PipelineManager.create(name="screen", delta_root="runs/delta") as pipeline:
            files = pipeline.run(IngestData, inputs=["data/*.csv"])
            scores = pipeline.run(MetricCalculator, inputs={"dataset": files.output("data")})
        print(scores.executed_count, scores.artifacts("metrics")[0].values)
    """

    def __init__(self, run: Run, instance: Any = None) -> None:
        self.config = PipelineConfig.from_run(run)
        self._scheduler = StepScheduler(run, instance)
        self._lease = run.store.acquire_lease([run.run_id])
        self._finalized = self._raised = False

    @classmethod
    def create(
        cls,
        name: str,
        delta_root: StrPath,
        staging_root: StrPath | None = None,
        working_root: StrPath | None = None,
        files_root: StrPath | None = None,
        failure_policy: FailurePolicy | str = FailurePolicy.CONTINUE,
        cache_policy: CachePolicy | str = CachePolicy.ALL_SUCCEEDED,
        backend: Backend | str = Backend.LOCAL,
        *,
        preserve_staging: bool = False,
        preserve_working: bool = False,
        skip_cache: bool = False,
        instance: Any = None,
        slurm: Any = None,
        endpoints: EndpointsArgument = None,
        pipeline_run_id: str | None = None,
    ) -> Self:
        """Start a run on the store at `delta_root`, which is created if it does not exist.

        Result logs are staged in `staging_root` and large files are stored in `files_root`, both in
        the store by default. Units run in `working_root`, by default the temporary directory. With a
        Dagster `instance`, each step is also a run in its UI. `slurm` is a SlurmConfig, or a
        dagster-slurm SlurmResource to submit over SSH. `endpoints` maps roles to the models that
        row operators call, or is a YAML file that does; by default, $ARTISAN_ENDPOINTS.
        """
        if not (isinstance(name, str) and name):
            raise InputError(f"A pipeline's name must be a non-empty string, not {name!r}.")
        settings: dict[str, Any] = {
            "failure_policy": parse_enum(FailurePolicy, failure_policy, "failure_policy"),
            "cache_policy": parse_enum(CachePolicy, cache_policy, "cache_policy"),
            "backend": parse_enum(Backend, backend, "backend"),
            "endpoints": read_endpoints(endpoints),
        }
        if slurm is not None:
            settings["slurm"] = SlurmConfig.from_value(slurm)
        if working_root:
            settings["working_root"] = resolve_local_path(working_root)
        run = Run(
            store=Store.create(delta_root, files_root=files_root, staging_root=staging_root),
            run_id=pipeline_run_id or generate_run_id(name),
            pipeline=name,
            skip_cache=skip_cache,
            preserve_staging=preserve_staging,
            preserve_working=preserve_working,
            **settings,
        )
        return cls(run, instance)

    @classmethod
    def resume(
        cls,
        delta_root: StrPath,
        staging_root: StrPath | None = None,
        pipeline_run_id: str | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> Self:
        """Continue a run: by default the latest, or the latest of the pipeline `name`.

        Its finished steps can be wired with `output`, and new steps are numbered after them.
        `settings` are those of `create`. An interrupted run does not need `resume`: run the
        pipeline again, and its finished units are cache hits.
        """
        records = find_run(Store(delta_root).history, pipeline_run_id, name)
        pipeline = cls.create(
            records[0].pipeline,
            delta_root,
            staging_root,
            pipeline_run_id=records[0].run_id,
            **settings,
        )
        scheduler = pipeline._scheduler
        scheduler.run = replace(scheduler.run, partition=records[0].partition)
        scheduler.restore_records(records)
        return pipeline

    @staticmethod
    def list_runs(delta_root: StrPath) -> pl.DataFrame:
        """Return one row per run in a store, newest first."""
        return Store(delta_root).history.list_runs()

    def run(
        self,
        operation: type[Definition],
        inputs: Any = None,
        params: Patch = None,
        backend: Backend | str | None = None,
        resources: Patch = None,
        execution: Patch = None,
        environment: Patch | str = None,
        tool: Patch = None,
        *,
        failure_policy: FailurePolicy | str | None = None,
        name: str | None = None,
        intermediates: str = "discard",
        skip_cache: bool = False,
    ) -> StepResult:
        """Run an operation, or a composite in its collapsed form, and wait for it.

        `inputs` maps roles to references or to lists of artifact ids. A curator also takes paths,
        directories and globs. Invalid wiring, params or paths raise InputError. A failed item does
        not raise: it is reported in the result, whose `success` is then false.
        """
        scheduler = self._get_active_scheduler()
        step = scheduler.add_step(
            operation,
            inputs,
            params,
            backend=backend,
            resources=resources,
            execution=execution,
            environment=environment,
            tool=tool,
            failure_policy=failure_policy,
            name=name,
            intermediates=intermediates,
            skip_cache=skip_cache,
        )
        return scheduler.run_now(step)

    def submit(
        self, operation: type[Definition], inputs: Any = None, params: Patch = None, **options: Any
    ) -> StepFuture:
        """Start a step in the background, with the arguments of `run`. It waits only for its inputs."""
        scheduler = self._get_active_scheduler()
        step = scheduler.add_step(operation, inputs, params, **options)
        exit_finalizers.register(self._finalize_at_exit)
        return scheduler.submit(step)

    def expand(
        self, composite: type[Definition], inputs: Any = None, params: Patch = None, **options: Any
    ) -> CompositeOutputs:
        """Run each operation of a composite as a separate step, named `<name>.<operation>`.

        `resources`, `execution`, `backend`, `failure_policy` and `skip_cache` apply to every step,
        and `environment` and `tool` to those that declare one.
        """
        scheduler = self._get_active_scheduler()
        steps, exported = scheduler.plan.expand(composite, inputs, params, **options)
        for index, step in enumerate(steps):
            try:
                scheduler.run_now(step)
            except BaseException:
                for remaining_step in steps[index + 1 :]:
                    scheduler.plan.remove_step(remaining_step)
                raise
        return exported

    def output(self, name: str, role: str, *, step_number: int | None = None) -> OutputReference:
        """Return a reference to the output `role` of the latest step called `name`."""
        return self._scheduler.plan.output(name, role, step_number=step_number)

    def cancel(self) -> None:
        """Stop the running steps, and skip later ones. Finished units stay in the cache.

        Ctrl-C and SIGTERM do this too, and then raise KeyboardInterrupt or SystemExit.
        """
        self._scheduler.cancel()

    def finalize(self) -> dict[str, Any]:
        """Wait for every step, and return a summary of the run. It may be called repeatedly."""
        run = self._scheduler.run
        with signal_handler.defer_signals():
            results = self._scheduler.wait_for_results()
            failed = self._raised or not all(result.success for result in results)
            status = Status.FAILED if failed else Status.SUCCEEDED
            status = Status.CANCELLED if run.cancelled.is_set() else status
            if not self._finalized:
                self._finalized = True
                exit_finalizers.unregister(self._finalize_at_exit)
                if results:
                    run.store.end_run(run.run_id, run.pipeline, status)
                self._lease.remove()
                logger.info("Pipeline %r %s after %d steps.", run.pipeline, status.value, len(self))
        return summarize_run(run, status, results)

    def _finalize_at_exit(self, error: BaseException | None) -> bool:
        """End the run as a `with` block would. Return False if a step failed unobserved."""
        scheduler = self._scheduler
        self._cancel_on_error(error)
        with signal_handler.defer_signals():
            scheduler.wait_for_steps()
            failed = scheduler.report_unobserved_failures()
            store_exists = Layout(self.config.delta_root).marker.exists()  # It may be temporary.
            if store_exists and not scheduler.has_crashed_step():
                self.finalize()
        return not failed

    def _cancel_on_error(self, error: BaseException | None) -> None:
        if error is not None:
            self._raised = True
            if self._scheduler.has_running_steps() or isinstance(error, KeyboardInterrupt):
                self.cancel()

    def _get_active_scheduler(self) -> StepScheduler:
        if self._finalized:
            raise InputError("This pipeline is finalized. Create a new one, or resume this run.")
        return self._scheduler

    @property
    def current_step(self) -> int:
        """The number of the next step."""
        return self._scheduler.plan.next_number

    def __iter__(self) -> Iterator[StepResult]:
        """Iterate over the steps' results, after waiting for running steps."""
        return iter(self._scheduler.wait_for_results())

    def __len__(self) -> int:
        return len(self._scheduler.get_step_names())

    @overload
    def __getitem__(self, index: int) -> StepResult: ...
    @overload
    def __getitem__(self, index: slice) -> list[StepResult]: ...
    def __getitem__(self, index: int | slice) -> StepResult | list[StepResult]:
        return list(self)[index]

    def __contains__(self, name: object) -> bool:
        return name in self._scheduler.get_step_names()

    def __bool__(self) -> bool:
        return len(self) > 0 and all(result.success for result in self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.finalize()
            return
        self._cancel_on_error(error)
        with suppress(ArtisanError):  # Do not mask the original exception.
            self.finalize()
