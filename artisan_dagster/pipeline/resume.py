"""Restores the finished steps of an earlier process into a plan."""

import polars as pl

from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.records import Status, StepRecord
from artisan_dagster.planning.composite import CompositeOutputs
from artisan_dagster.planning.implicit_inputs import Node
from artisan_dagster.planning.plan import Plan
from artisan_dagster.planning.step import OutputReference
from artisan_dagster.store.history import History


def find_run(history: History, run_id: str | None, name: str | None) -> list[StepRecord]:
    """Return the step records of `run_id`, or of the latest run, of the pipeline `name` if set."""
    runs = history.list_runs()
    if name is not None:
        if name not in runs["pipeline"]:
            raise InputError(
                f"The store has no run of {name!r}. {format_choices(name, runs['pipeline'])}"
            )
        runs = runs.filter(pipeline=name)
    if run_id is not None:
        if run_id not in runs["pipeline_run_id"]:
            raise InputError(
                f"{repr(name) if name else 'The store'} has no run {run_id!r} with recorded steps. "
                + format_choices(run_id, runs["pipeline_run_id"])
            )
    elif runs.is_empty():
        raise InputError("The store has no run to resume.")
    else:
        run_id = runs["pipeline_run_id"][0]
    records = history.select_steps(pl.col("run_id") == run_id)
    return sorted(records, key=lambda record: record.step_number)


def restore_steps(plan: Plan, records: list[StepRecord]) -> list[StepRecord]:
    """Add a run's finished steps to `plan`, so later steps can reference them, and return them."""
    finished = [r for r in records if r.parent_id is None and r.status != Status.CANCELLED]
    for record in finished:
        refs = {
            role: OutputReference(record.step_number, role, stream.artifact_type, record.step_id)
            for role, stream in record.outputs.items()
        }
        inner = [child for child in records if child.parent_id == record.step_id]
        for step in inner or [record]:
            plan.graph.nodes[step.step_id] = Node.from_record(step)
        if inner:
            exports = {refs[role]: (s.step_id, s.role) for role, s in record.outputs.items()}
            plan.graph.hide_inner_steps([step.step_id for step in inner], exports)
        plan.restore_step(
            record.step_name,
            record.step_key,
            record.step_number,
            CompositeOutputs(record.step_name, refs),
        )
    return finished
