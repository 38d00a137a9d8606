"""Runs a script's steps, in the caller's thread or in the background, and keeps their results."""

import threading
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import Status, StepRecord, Stream
from artisan_dagster.execution import outputs
from artisan_dagster.execution.run import Run
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.execution.step_runner import run_step
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.params import Patch
from artisan_dagster.pipeline.futures import StepFuture
from artisan_dagster.pipeline.progress import ProgressBar, log_result, logger
from artisan_dagster.pipeline.resume import restore_steps
from artisan_dagster.pipeline.signals import signal_handler
from artisan_dagster.planning.plan import Plan
from artisan_dagster.planning.step import OutputReference, Step
from artisan_dagster.store.store import PendingCommit
from artisan_dagster.worker.process_settings import snapshot_context


class StepScheduler:
    """Tracks the steps of one run: those restored from the store, and those started here."""

    def __init__(self, run: Run, instance: Any) -> None:
        self.run, self.plan, self._instance = run, Plan(), instance
        self.plan.graph.find_stored_step = lambda step_id: run.store.history.get_steps_by_id(
            [step_id]
        ).get(step_id)
        self._restored_results: list[StepResult] = []
        self._futures: dict[str, StepFuture] = {}

    def restore_records(self, records: list[StepRecord]) -> None:
        """Add steps that another process or writer finished to this run."""
        self._restored_results += [
            StepResult(record, self.run.store) for record in restore_steps(self.plan, records)
        ]

    def add_step(
        self, operation: type[Definition], inputs: Any, params: Patch, **options: Any
    ) -> Step:
        step = self.plan.add(operation, inputs, params, **options)
        # Another writer, such as InteractiveFilter, may have added a step to this run.
        known_ids = {*self._futures, *(result.step_run_id for result in self._restored_results)}
        external_records = self.run.store.history.get_steps_by_id(
            {ref.step_id for ref in step.wired} - known_ids
        )
        if same_run_records := [
            record for record in external_records.values() if record.run_id == self.run.run_id
        ]:
            self.plan.remove_step(step)
            self.restore_records(same_run_records)
            step = self.plan.add(operation, inputs, params, **options)
        return step

    def run_now(self, step: Step) -> StepResult:
        with signal_handler.defer_signals():
            future = self._register_step(step)
            try:
                future.completion.set_result(self._execute_step(step))
            except BaseException:
                del self._futures[step.step_id]
                self.plan.remove_step(step)
                raise
            finally:
                if not self.has_running_steps():
                    signal_handler.unregister_scheduler(self)
        return future.result()

    def submit(self, step: Step) -> StepFuture:
        with signal_handler.defer_signals():
            future = self._register_step(step)
            threading.Thread(
                target=self._run_in_background,
                args=(future,),
                name=f"step {step.name}",
                context=snapshot_context(),
            ).start()
        return future

    def report_unobserved_failures(self) -> bool:
        """Log each finished step whose failure the script never retrieved. Return whether any."""
        failed = False
        for future in list(self._futures.values()):
            if future.observed or not future.done:
                continue
            if error := future.completion.exception():
                logger.error("Submitted step %r raised.", future.step_name, exc_info=error)
                failed = True
            elif (result := future.completion.result()).status == Status.FAILED:
                logger.error(
                    "Submitted step %r failed: %s", future.step_name, result.metadata.get("error")
                )
                failed = True
        return failed

    def has_running_steps(self) -> bool:
        return not all(future.done for future in list(self._futures.values()))

    def cancel(self) -> None:
        self.run.cancelled.set()

    def get_step_names(self) -> list[str]:
        steps: list[StepResult | StepFuture] = [*self._restored_results, *self._futures.values()]
        return [step.step_name for step in steps]

    def wait_for_steps(self) -> list[StepFuture]:
        futures = list(self._futures.values())
        try:
            wait([future.completion for future in futures])
        finally:
            signal_handler.unregister_scheduler(self)
        return futures

    def has_crashed_step(self) -> bool:
        """Return whether a step raised an exception that `wait_for_results` would raise again."""
        return any(f.done and f.completion.exception() for f in list(self._futures.values()))

    def wait_for_results(self) -> list[StepResult]:
        """Wait for the running steps, and return all results in step order."""
        futures = self.wait_for_steps()
        for future in futures:
            future.observed = True
        results = [*self._restored_results, *(future.completion.result() for future in futures)]
        return sorted(results, key=lambda result: result.step_number)

    def _register_step(self, step: Step) -> StepFuture:
        future = self._futures[step.step_id] = StepFuture(step)
        if not self.run.cancelled.is_set():
            signal_handler.register_scheduler(self)
        return future

    def _run_in_background(self, future: StepFuture) -> None:
        """Run a step. An InputError is recorded as its result, because later steps may wait for it."""
        try:
            try:
                result = self._execute_step(future.step)
            except InputError as error:
                future.input_error, commit = (
                    error,
                    PendingCommit([self.run.create_record(future.step)]),
                )
                outputs.finish_with_error(future.step, commit.record, commit.batch, str(error))
                self.run.store.publish(commit)
                log_result(result := StepResult(commit.record, self.run.store))
            future.completion.set_result(result)
        except BaseException as error:
            future.completion.set_exception(error)

    def _resolve_stream(self, ref: OutputReference) -> Stream:
        if future := self._futures.get(ref.step_id):
            return future.completion.result().record.outputs[ref.role]
        for record in self.run.store.history.get_steps_by_id([ref.step_id]).values():
            if ref.role in record.outputs:
                return record.outputs[ref.role]
        raise InputError(
            f"Output {ref.role!r} of step {ref.source_step} is not in this store. To use another "
            "store's outputs, run IngestPipelineStep."
        )

    def _execute_step(self, step: Step) -> StepResult:
        streams = {ref: self._resolve_stream(ref) for ref in step.references}
        bar = ProgressBar()
        run = replace(self.run, on_progress=bar)
        try:
            if self._instance is None:
                commit = run_step(step, streams, run)
                run.store.publish(commit)
            else:
                from artisan_dagster.orchestration.eager import run_as_dagster_run

                commit = run_as_dagster_run(step, streams, run, self._instance)
        finally:
            bar.close()
        result = StepResult(commit.record, run.store)
        if not run.dry_run:
            log_result(result)
        return result
